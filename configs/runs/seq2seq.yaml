# A target for each source. Rows with the same source are its references in evaluation.
task: seq2seq
model: google-t5/t5-small
train: train.csv
evaluate: test.csv
output: writer
