"""As much of W&B's private protocol as its client needs, on loopback; and a reader of the client's offline files."""

import gzip
import json
import re
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.files, self.artifacts, self.requests = {}, {}, [], []
        self.refuses = lambda operation: None
        """The error status for an operation, if it is to get one."""
        self.deleted = {}
        """By id, the status that refuses a run that its owner deleted. Users have reported both 409 and 410."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, operation, variables):
        if operation == "UpsertBucket":
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, {"history": [], "summary": {}})
            run |= {key: value for key, value in variables.items() if value is not None}
            project = {"id": "p", "name": run["project"], "entity": {"id": "e", "name": run.get("entity") or "me"}}
            bucket = {"id": name, "name": name, "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if operation == "RunResumeStatus":
            run = self.runs.get(variables["name"])
            bucket = run and {
                "id": variables["name"],
                "name": variables["name"],
                "summaryMetrics": json.dumps(run["summary"]),
                "historyTail": json.dumps([json.dumps(line) for line in run["history"][-1:]]),
                "historyLineCount": len(run["history"]),
                "logLineCount": 0,
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "config": run["config"],
                "wandbConfig": '{"t": {}}',
            }
            return {
                "model": {
                    "id": "p",
                    "name": variables["project"],
                    "entity": {"id": "e", "name": "me"},
                    "bucket": bucket,
                }
            }
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if operation == "CreateArtifact":
            self.artifacts.append(variables["input"])
            artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
            return {"createArtifact": {"artifact": artifact}}
        viewer = {"id": "u", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}
        return {"project": {"artifact": None}, "viewer": viewer, "serverInfo": {"features": []}}

    def delete(self, name, status):
        self.deleted[name] = status
        self.runs.pop(name, None)

    def stream(self, name, content):
        run, files = self.runs[name], content.get("files") or {}
        run["history"] += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        for line in files.get("wandb-summary.json", {}).get("content", []):
            run["summary"] = json.loads(line)
        if content.get("complete"):
            run["exitcode"] = content.get("exitcode")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        content = json.loads(body) if self.path.endswith(("graphql", "file_stream")) else {}
        named = re.search(r"(?:query|mutation)\s+(\w+)", content.get("query", ""))
        operation, answer = named[1] if named else self.path.rpartition("/")[2], {}
        self.server.requests.append(operation)
        variables = content.get("variables") or {}
        run = self.path.split("/")[-2] if operation == "file_stream" else variables.get("name") or variables.get("id")
        if status := self.server.refuses(operation):
            answer = {"error": "refused"}
        elif operation in ("UpsertBucket", "file_stream") and (status := self.server.deleted.get(run)):
            answer = {"errors": [{"message": f"run {run} was previously created and deleted; try a new run id"}]}
        elif "query" in content:
            answer = {"data": self.server.answer(operation, variables)}
        elif operation == "file_stream":
            self.server.stream(run, content)
        else:
            self.server.files[self.path] = body
        data = json.dumps(answer).encode()
        self.send_response(status or 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass


def offline_messages(folder):
    """A run's messages: after a header of 7 bytes, chunks with 7 bytes of their own, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = next(folder.glob("*.wandb")).read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole message, or its last part
            yield Record.FromString(pending)
            pending = b""


def read_offline(folder):
    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    run = {"history": [], "summary": {}, "artifacts": []}
    for message in offline_messages(folder):
        match message.WhichOneof("record_type"):
            case "run":
                run |= {"run": message.run, "config": values(message.run.config.update)}
            case "history":
                run["history"].append(values(message.history.item))
            case "summary":
                run["summary"] |= values(message.summary.update)
            case "artifact":
                run["artifacts"].append(message.artifact)
            case "exit":
                run["exitcode"] = message.exit.exit_code
    return run
