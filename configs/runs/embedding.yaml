# Vectors for search, from pairs of a query and its document. The other documents of a step are the negatives.
task: embedding
model: sentence-transformers/all-MiniLM-L6-v2
train: pairs.csv
evaluate: 0.1
output: embedder
