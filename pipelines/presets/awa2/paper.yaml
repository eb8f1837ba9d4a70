# langcbm init DIR --preset awa2 --data PATH --recipe paper

vlm:
  prompt: How would you describe this animal?
