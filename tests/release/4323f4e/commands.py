"""The commands that filled project/, and the views of it that expected.json holds. Each key is the `--out` folder."""

SHAPES = "--set shapes.train_images=60 --set shapes.test_images=12 --set batch_size=16 --devices cpu"
FROZEN = "--recipe probe --backbone small-cnn --set image_size=32 --set precision=float32"
TABLE = "--datasets colours/labels.csv --set batch_size=8 --devices cpu"
VECTORS = "--set batch_size=8 --set lr=0.01 --set precision=float32 --devices cpu"
SHORT = "--set epochs=2 --set evaluate_every=2"

FINISHED = {
    "tuned": (
        "--plugin pinned.py --methods selective,ridge,signed --settings partial --proportions 0.7 --tune 6 "
        f"--seeds 0,1 {TABLE} {FROZEN} --set epochs=3 --set lr=0.03"
    ),
    "from-winners": "--suite tuned/winners.toml --seeds 2 --devices cpu",
    "swept": f"--methods an,splc --sweep splc.margin=0.5,1.5 --seeds 0,1 {TABLE} {FROZEN} {SHORT}",
    "trials": f"--methods asl --trials 3 {TABLE} {FROZEN} {SHORT}",
    "method-lr": f"--methods an,apl --settings bdl --seeds 0,1 --set apl.lr=0.03 {SHAPES} {SHORT}",
    "cross-validated": f"--trials 1 {TABLE} {FROZEN} {SHORT}",
    "suite": "--suite suite.toml --devices cpu",
    "tuned-suite": "--suite tuned-suite.toml --devices cpu",
    "features": f"--methods an,ridge --datasets split.npz {VECTORS} {SHORT} --keep-checkpoints",
    "unsplit-features": f"--methods an --datasets unsplit.npz {VECTORS} {SHORT}",
    "plugin": (
        f"--plugin mine.py --methods slow-teacher --settings some-classes --proportions 0.9 {TABLE} {FROZEN} {SHORT}"
    ),
    # Seed 0 is 64e3450's cell. This release kept it, and trained seed 1 under the same hash of the plugin.
    "carried": (
        "--plugin mine.py --methods weak-negative --seeds 0,1 --datasets photos/labels.csv --set batch_size=8 "
        f"--devices cpu {FROZEN} {SHORT}"
    ),
}
# Stopped after the second step of the second of three epochs.
STOPPED = {
    "stopped-features": (
        f"--plugin pinned.py --methods an,role,signed {TABLE} {FROZEN} --set epochs=3 --set lr=0.01 "
        "--set role.expected_positives=1.5"
    ),
    "stopped-images": (
        f"--methods apl --settings bdl {SHAPES} --set freeze=stage1 --set epochs=3 --set ema_decay=none "
        "--set optimizer=sgd"
    ),
}
# Stopped within the second round of trials.
STOPPED_SEARCH = {
    "stopped-search": (
        f"--methods asl --settings partial --proportions 0.7 --tune 6 {SHAPES} {FROZEN} --set epochs=3 --set lr=0.003"
    )
}
QUEUED = {
    "queued": f"--methods an,ai --settings bdl {SHAPES} {SHORT} --launcher slurm",
    "queued-search": f"--methods an --settings bdl --seeds 0,1 --tune 2 {SHAPES} {SHORT} --launcher slurm",
}
PACK = "pack tuned method-lr swept --out packed/all.records.xz"
# The folder of each model, its run, and what it was asked to tag.
MODELS = {"calibrated-model": ("cross-validated", "photos"), "features-model": ("features", "new.npy")}
# The arguments of further exports, of which only the scores are kept.
EXPORTS = {
    "tuned --method selective": "photos",
    "tuned --method signed": "photos",
    "swept --method splc": "photos",
    "method-lr --method apl": "photos",
    "tuned-suite --method asl": "photos",
    "unsplit-features": "new.npy",
    "carried": "photos",
}
SUGGEST = "suggest cross-validated --folds 2 --devices cpu"

# A folder, and the arguments of load_results. Other thresholds than 0.5 are scored anew from the stored logits.
FRAMES = {
    **{out: (out, {}) for out in FINISHED},
    "tuned, fitted": ("tuned", {"select": "partial-validation", "threshold": "fitted"}),
    "swept, oracle, EMA, 0.2": ("swept", {"select": "oracle", "weights": "ema", "threshold": 0.2}),
    "cross-validated, fitted": ("cross-validated", {"threshold": "fitted-per-class"}),
    "pack": ("packed", {}),
}
LEADERBOARDS = [*FINISHED, "packed", "swept --select oracle --threshold 0.2 --baseline an"]
