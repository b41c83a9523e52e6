# Preferences, learnt by the adapter that chat.yaml has written.
task: dpo
model: tuned
train: preferences.jsonl
evaluate: 0.1
output: preferred
lora: 16
