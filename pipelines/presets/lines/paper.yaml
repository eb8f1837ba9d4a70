# langcbm init DIR --preset lines --recipe paper

data:
  recipe: paper # under 1% of images hold a triangle; `balanced` is the harder test
