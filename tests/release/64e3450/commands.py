"""The commands that filled project/, and the views of it that expected.json holds."""

SHAPES = "--set shapes.train_images=40 --set shapes.test_images=12 --set batch_size=16 --devices cpu"
FROZEN = "--recipe probe --backbone small-cnn --set image_size=32 --set precision=float32"
TABLE = "--datasets photos/labels.csv --set batch_size=8 --devices cpu"
SHORT = "--set epochs=2 --set evaluate_every=2"

FINISHED = {
    "built-in methods": f"--methods an,apl --settings bdl --seeds 0,1 {SHAPES} {SHORT}",
    "a first stage": f"--methods selective --settings partial --proportions 0.5 --seeds 1 {SHAPES} {SHORT}",
    "a suite": "--suite suite.toml --devices cpu",
    "a plugin file": f"--plugin mine.py --methods weak-negative,slow-teacher {TABLE} {FROZEN} {SHORT}",
    "a plugin's setting": (
        f"--plugin mine.py --methods an --settings some-classes --proportions 0.9 {TABLE} {FROZEN} {SHORT}"
    ),
    "a sweep": f"--methods splc --sweep splc.margin=0.5,1.5 {TABLE} {FROZEN} {SHORT}",
    "trials": f"--methods asl --trials 2 {TABLE} {FROZEN} {SHORT}",
    "an imported mask": f"--methods an --settings imported --set imported.file=mask.npz {TABLE} {FROZEN} {SHORT}",
    "a blocks file": f"--methods an --settings bdl --set bdl.blocks_file=blocks.json {TABLE} {FROZEN} {SHORT}",
}
# Stopped as the third of four epochs began.
STOPPED = {
    "stopped-features": (
        f"--plugin mine.py --methods role,slow-teacher {TABLE} {FROZEN} --set epochs=4 --set lr=0.01 "
        "--set role.expected_positives=1.5"
    ),
    "stopped-images": (
        f"--plugin mine.py --methods slow-teacher {TABLE} --recipe demo --set freeze=stage1 --set epochs=4 "
        "--set ema_decay=none --set optimizer=sgd"
    ),
}
QUEUED = f"--methods an,ai --settings bdl {SHAPES} {SHORT} --launcher slurm --out queued"
MASK = "inspect photos/labels.csv --settings partial --proportions 0.7 --export-masks masks"

# A folder, and the arguments of load_results. Other thresholds than 0.5 are scored anew from the stored logits.
FRAMES = {
    "last": ("runs", {}),
    "oracle, EMA, 0.2": ("runs", {"select": "oracle", "weights": "ema", "threshold": 0.2}),
    "fitted": ("runs", {"select": "partial-validation", "threshold": "fitted-per-class"}),
    "script": ("script-runs", {}),
    "pack": ("packed", {}),
}
LEADERBOARDS = ["runs", "runs --select oracle --threshold 0.2 --baseline an", "packed", "script-runs"]
