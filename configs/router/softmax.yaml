scores: softmax
