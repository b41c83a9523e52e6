# One label for a text, or for a pair of texts. Give your own files as train=... evaluate=...
task: classification
model: google/bert_uncased_L-2_H-128_A-2
train: train.csv
evaluate: test.csv
output: classifier
