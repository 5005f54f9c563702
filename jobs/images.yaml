# Classifies each image of a folder. These two are drawings; point input.uri at photographs.
input:
  uri: data/images
model:
  uri: microsoft/resnet-50
task:
  kind: classify
output:
  uri: out/images
