kind: link_prediction
