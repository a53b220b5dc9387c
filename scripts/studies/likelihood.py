"""The study of the methods that model the annotation, with a folder for each dataset and backbone."""

from collections.abc import Mapping

from plbench.leaderboards.report import build_report
from plbench.leaderboards.tables.model import ReportOptions, Table

from .claims import beats, verdict_tables
from .study import Study

FOLDER = "annotation-likelihood/"
_OURS = "ridge-likelihood", "annotation-likelihood"
_METRICS = "mAP", "OF1", "CF1", "Brier_skill", "calibration"


def likelihood_tables(studies: Mapping[str, Study]) -> list[Table]:
    """Each of our methods against each of the others in mAP, and then all scores."""
    parts = {name.removeprefix(FOLDER): study for name, study in studies.items() if name.startswith(FOLDER)}
    rivals = sorted({record.method.name for study in parts.values() for record in study.records} - set(_OURS))
    claims = [beats(f"{ours} beats {rival}", ours, rival) for ours in _OURS for rival in rivals]
    tables = verdict_tables("Our methods against the others", claims, {name: [part] for name, part in parts.items()})
    view = ReportOptions(metrics=_METRICS)
    return [*tables, *(table for study in parts.values() for table in build_report(study.records, view))]
