# A tag for each word, from CoNLL files or from records with lists of tokens and tags.
task: tagging
model: sentence-transformers/all-MiniLM-L6-v2
train: train.conll
evaluate: dev.conll
output: tagger
