#!/usr/bin/env bash
# The grids behind these results: run.sh DATA_ROOT RUNS [STUDY...]. They resume, so run it again after a stop.
set -euo pipefail
data=$1 runs=$2
shift 2

losses=ai,an,asl,splc,ll-ct,selective,pasl,hpl,apl,gr-loss,gpr,hill,annotation-likelihood
solved=ridge,logistic,ridge-likelihood
clip=(--backbone clip-vit-b-32.openai)

grid() { plbench run --data-root "$data" --out "$runs/$study" "$@" >/dev/null; }

coco() {
    grid --datasets coco2014 --seeds 0-9 "$@" --settings bdl,single-positive,partial --proportions 0.1 --searches 5
    grid --datasets coco2014 --seeds 0-9 "$@" --settings full --searches 1
}

coco-clip() {
    coco --methods "$losses,$solved,text-prior,clip-zero-shot" "${clip[@]}" --tune 16 --set evaluate_every=30
}

# This head starts near its goal, and gained nothing from more epochs on held-out training photos.
coco-text-prior() {
    coco --methods "text-prior+${losses//,/,text-prior+},text-prior,clip-zero-shot" "${clip[@]}" --tune 8 \
        --set epochs=10 --set evaluate_every=10
}

coco-resnet18() {
    coco --methods "$losses,$solved" --tune 16 --set evaluate_every=30
}

# A search would take hours. So each method is in the table of its best learning rate, out of two or three that were
# tried on held-out training photos. DualCoOp's is 0.03 and DualCoOp + APL's is 0.003, and they meet at both.
voc() {
    grid --datasets voc2012 --settings bdl --seeds 0-4 --backbone clip-rn50.openai \
        --set epochs=10 --set batch_size=32 --set evaluate_every=10 --set "lr=$1" --methods "$2"
}

voc-prompts() {
    voc 0.003 dualcoop,dualcoop+apl,dualcoop+an,positivecoop,scpnet,clip-zero-shot
    voc 0.0003 hspnet
}

voc-dualcoop() {
    voc 0.03 dualcoop,dualcoop+apl
}

long-coco-resnet18() {
    grid --datasets coco2014 --methods an,pasl,splc,apl --settings bdl --seeds 0-2 \
        --recipe finetune --backbone resnet18.a1_in1k --set freeze=stage3 --set image_size=96 --set batch_size=128
}

studies=("$@")
if [ $# = 0 ]; then
    studies=(coco-{clip,text-prior,resnet18} voc-{prompts,dualcoop} long-coco-resnet18)
fi
for study in "${studies[@]}"; do
    "$study"
done
