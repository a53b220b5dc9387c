#!/usr/bin/env bash
# The grids behind these results: run.sh DATA_ROOT RUNS [STUDY...]. They resume, so run it again after a stop.
set -euo pipefail
data=$1 runs=$2
shift 2

candidates=(--plugin "$(dirname "$0")/../../scripts/studies/fill_candidates.py")
baselines=ridge,logistic
main=ai,an,asl,splc,ll-ct,selective,pasl,hpl,apl
no_class_maps=$main,an-ls,bn-bce,em,epr,focal,gr-loss,hill,ll-r,ll-cp,partial-bce,plcl,role,s-bce,wan,logicmix,latent-noise
in_claims=an,splc,ll-ct,selective,pasl,hpl,apl
saliency=bn-bce,sr,sr-st

five_conditions=(--settings full,bdl,single-positive,partial --proportions 0.1,0.5)
two_conditions=(--settings bdl,partial --proportions 0.1)

resnet=(--datasets coco2014 --tune 16)
dinov2=(--datasets coco2014 --tune 8 --backbone dinov2-small --set evaluate_every=30)
# With 378 training images, the usual batch size would leave only 90 steps.
voc=(--datasets voc2012 --tune 8 --set batch_size=32 --set evaluate_every=30)

grid() { plbench run --data-root "$data" --out "$runs/$study" --devices cpu,cpu "$@" >/dev/null; }
probe() { grid --seeds 0-9 "$@"; }
second_tune_seed() { study=second-tune-seed/$study probe --tune-seed 1 "$@"; }

probe-coco-resnet18() {
    probe "${resnet[@]}" --methods $no_class_maps,$baselines "${five_conditions[@]}"
    second_tune_seed "${resnet[@]}" --methods $no_class_maps,$baselines "${two_conditions[@]}"
}

probe-coco-dinov2() {
    probe "${dinov2[@]}" --methods $no_class_maps,$baselines "${five_conditions[@]}"
    second_tune_seed "${dinov2[@]}" --methods $in_claims "${two_conditions[@]}"
}

probe-voc-resnet18() {
    probe "${voc[@]}" --methods $main,$saliency,$baselines \
        --settings full,bdl,single-positive,partial --proportions 0.1,0.5,0.9
    second_tune_seed "${voc[@]}" --methods $in_claims "${two_conditions[@]}"
    second_tune_seed "${voc[@]}" --methods $saliency --settings partial --proportions 0.1,0.9
}

# These datasets have no blocks, so `bdl` does not apply.
probe-features() {
    probe --datasets "$data/scene.npz,$data/yeast.npz,$data/corel5k.npz" --tune 8 --methods $main,$baselines \
        --settings full,single-positive,partial --proportions 0.1,0.5 --set evaluate_every=30
}

long-shapes() {
    grid --methods $main --settings bdl --tune 4 --seeds 0-4 \
        --set shapes.train_images=256 --set augmentation=none --set epochs=200 --set evaluate_every=10
}

long-coco-resnet18() {
    grid --datasets coco2014 --methods an,pasl,splc,apl --settings bdl --seeds 0-2 \
        --recipe finetune --backbone resnet18.a1_in1k --set freeze=stage3 --set image_size=96 --set batch_size=128
}

# Tunes the candidates, and then compares all methods' winners on held-out images. It needs probe-coco-resnet18.
new-method-search() {
    local study=new-method/validation
    study=$study/search grid "${resnet[@]}" "${candidates[@]}" "${two_conditions[@]}" \
        --methods linear-fill,kernel-ridge,kernel-fill,two-layer,two-layer-teacher
    for searched in $study/search probe-coco-resnet18; do
        grid --suite "$runs/$searched/winners.toml" "${candidates[@]}" "${two_conditions[@]}" \
            --seeds 0-3 --set validation=0.2 --set evaluate_every=30
    done
}

# The best candidate on validation, against the best published method of each condition and the linear baselines.
# It would ship if, in one condition, it beat all four in all three studies, beyond the interval over seeds.
new-method-confirmation() {
    local fresh=(--seeds 10-19 --tune-seed 2 "${candidates[@]}" "${two_conditions[@]}")
    fresh+=(--methods linear-fill,gr-loss,role,$baselines)
    study=new-method/fresh-voc-resnet18 grid "${voc[@]}" "${fresh[@]}"
    study=new-method/fresh-coco-resnet18 grid "${resnet[@]}" "${fresh[@]}"
    study=new-method/fresh-coco-dinov2 grid "${dinov2[@]}" "${fresh[@]}"
}

studies=("$@")
if [ $# = 0 ]; then
    studies=(probe-{coco-resnet18,coco-dinov2,voc-resnet18,features} long-{shapes,coco-resnet18})
    studies+=(new-method-{search,confirmation})
fi
for study in "${studies[@]}"; do
    "$study"
done
