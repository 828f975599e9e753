#!/usr/bin/env bash
# Export distilgpt2 and SmolLM2 into FOLDER with Optimum and with ONNX Runtime GenAI's builder, in an environment of their own.
set -euo pipefail
mkdir -p "$1" && cd "$1"
export ORT_DISABLE_TELEMETRY=1 OPENVINO_TELEMETRY_OPTOUT=1 HF_HUB_DISABLE_TELEMETRY=1 USE_HUB_KERNELS=0
python3 -m venv env
env/bin/pip install --quiet torch==2.13.0
env/bin/pip install --quiet 'optimum-onnx[onnxruntime]==0.1.0' optimum-intel==1.27.0 transformers==4.57.6 \
    openvino==2026.5.1 nncf==3.4.0 onnxruntime-genai==0.18.0 onnx-ir onnxscript accelerate httpx typer
# Optimum needs transformers 4, and the builder 5.
env/bin/pip install --quiet --no-deps --target tf5 transformers==5.27.1 'tokenizers<0.24' 'huggingface-hub>=2.4,<3' \
    httpx2 httpcore2 truststore

gpt=distilbert/distilgpt2 smol=HuggingFaceTB/SmolLM2-135M-Instruct task=(--task text-generation-with-past)
env/bin/optimum-cli export onnx -m $gpt "${task[@]}" gpt
env/bin/optimum-cli export onnx -m $smol "${task[@]}" smol
env/bin/optimum-cli export openvino -m $gpt "${task[@]}" --weight-format fp32 gpt_ov
env/bin/optimum-cli export openvino -m $smol "${task[@]}" --weight-format fp16 smol_ov
for pair in genai:fp32 genai4:int4; do
    PYTHONPATH=tf5 env/bin/python -m onnxruntime_genai.models.builder -m $smol -o "${pair%:*}" -p "${pair#*:}" -e cpu \
        -c ~/.cache/huggingface/hub --extra_options hf_token=false
done
