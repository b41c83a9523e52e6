# A LoRA adapter, from chats, instructions or plain text. Add quantize=true for QLoRA, or lora=null to train all.
task: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
train: chats.jsonl
evaluate: 0.1
output: tuned
lora: 16
