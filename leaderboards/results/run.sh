#!/usr/bin/env bash
# The grids behind these results: run.sh DATA_ROOT RUNS [STUDY...]. They resume, so run it again after a stop.
set -euo pipefail
data=$1 runs=$2
shift 2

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
# These studies had a single search, and gave only the linear baselines features of one length.
probe() { grid --seeds 0-9 --searches 1 --set standardise=true "$@"; }
second_tune_seed() { study=second-tune-seed/$study probe --tune-seed 1 "$@"; }

probe-coco-defaults() {
    grid "${resnet[@]}" --seeds 0-9 --methods ai,an,asl,splc,ll-ct,selective,pasl,apl,ridge --settings bdl
}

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
    grid --methods $main --settings bdl --tune 4 --searches 1 --seeds 0-4 \
        --set shapes.train_images=256 --set augmentation=none --set epochs=200 --set evaluate_every=10
}

long-coco-resnet18() {
    grid --datasets coco2014 --methods an,pasl,splc,apl --settings bdl --seeds 0-2 \
        --recipe finetune --backbone resnet18.a1_in1k --set freeze=stage3 --set image_size=96 --set batch_size=128
}

annotation-likelihood() {
    part() {
        study=annotation-likelihood/$1 grid "${@:2}" --settings bdl --seeds 10-14 \
            --methods an,splc,apl,gr-loss,ridge,logistic,annotation-likelihood,ridge-likelihood
    }
    local clip=(--backbone clip-vit-b-32.openai) small=(--datasets voc2012 --set batch_size=32 --set evaluate_every=30)
    part coco-clip --datasets coco2014 --tune 8 "${clip[@]}"
    part coco-resnet18 --datasets coco2014 --tune 4
    part voc-clip "${small[@]}" --tune 4 "${clip[@]}"
    part voc-resnet18 "${small[@]}" --tune 4
}

studies=("$@")
if [ $# = 0 ]; then
    studies=(probe-{coco-defaults,coco-resnet18,coco-dinov2,voc-resnet18,features} long-{shapes,coco-resnet18})
    studies+=(annotation-likelihood)
fi
for study in "${studies[@]}"; do
    "$study"
done
