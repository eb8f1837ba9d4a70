# The attributes of Animals with Attributes 2 (Xian et al. 2019), named as in its predicates.txt.
# They describe a class, so many of them cannot be seen in any one picture.
version: 1
groups:
  black:
    kind: yes-no
    values:
      yes: {sentence: The animal is black.}
      no: {sentence: The animal is not black.}
  white:
    kind: yes-no
    values:
      yes: {sentence: The animal is white.}
      no: {sentence: The animal is not white.}
  blue:
    kind: yes-no
    values:
      yes: {sentence: The animal is blue.}
      no: {sentence: The animal is not blue.}
  brown:
    kind: yes-no
    values:
      yes: {sentence: The animal is brown.}
      no: {sentence: The animal is not brown.}
  gray:
    kind: yes-no
    values:
      yes: {sentence: The animal is gray.}
      no: {sentence: The animal is not gray.}
  orange:
    kind: yes-no
    values:
      yes: {sentence: The animal is orange.}
      no: {sentence: The animal is not orange.}
  red:
    kind: yes-no
    values:
      yes: {sentence: The animal is red.}
      no: {sentence: The animal is not red.}
  yellow:
    kind: yes-no
    values:
      yes: {sentence: The animal is yellow.}
      no: {sentence: The animal is not yellow.}
  patches:
    kind: yes-no
    values:
      yes: {sentence: The animal has patches.}
      no: {sentence: The animal has no patches.}
  spots:
    kind: yes-no
    values:
      yes: {sentence: The animal has spots.}
      no: {sentence: The animal has no spots.}
  stripes:
    kind: yes-no
    values:
      yes: {sentence: The animal has stripes.}
      no: {sentence: The animal has no stripes.}
  furry:
    kind: yes-no
    values:
      yes: {sentence: The animal is furry.}
      no: {sentence: The animal is not furry.}
  hairless:
    kind: yes-no
    values:
      yes: {sentence: The animal is hairless.}
      no: {sentence: The animal is not hairless.}
  toughskin:
    kind: yes-no
    values:
      yes: {sentence: The animal has tough skin.}
      no: {sentence: The animal has no tough skin.}
  big:
    kind: yes-no
    values:
      yes: {sentence: The animal is big.}
      no: {sentence: The animal is not big.}
  small:
    kind: yes-no
    values:
      yes: {sentence: The animal is small.}
      no: {sentence: The animal is not small.}
  bulbous:
    kind: yes-no
    values:
      yes: {sentence: The animal is bulbous.}
      no: {sentence: The animal is not bulbous.}
  lean:
    kind: yes-no
    values:
      yes: {sentence: The animal is lean.}
      no: {sentence: The animal is not lean.}
  flippers:
    kind: yes-no
    values:
      yes: {sentence: The animal has flippers.}
      no: {sentence: The animal has no flippers.}
  hands:
    kind: yes-no
    values:
      yes: {sentence: The animal has hands.}
      no: {sentence: The animal has no hands.}
  hooves:
    kind: yes-no
    values:
      yes: {sentence: The animal has hooves.}
      no: {sentence: The animal has no hooves.}
  pads:
    kind: yes-no
    values:
      yes: {sentence: The animal has pads.}
      no: {sentence: The animal has no pads.}
  paws:
    kind: yes-no
    values:
      yes: {sentence: The animal has paws.}
      no: {sentence: The animal has no paws.}
  longleg:
    kind: yes-no
    values:
      yes: {sentence: The animal has long legs.}
      no: {sentence: The animal has no long legs.}
  longneck:
    kind: yes-no
    values:
      yes: {sentence: The animal has a long neck.}
      no: {sentence: The animal has no long neck.}
  tail:
    kind: yes-no
    values:
      yes: {sentence: The animal has a tail.}
      no: {sentence: The animal has no tail.}
  chewteeth:
    kind: yes-no
    values:
      yes: {sentence: The animal has chewing teeth.}
      no: {sentence: The animal has no chewing teeth.}
  meatteeth:
    kind: yes-no
    values:
      yes: {sentence: The animal has tearing teeth.}
      no: {sentence: The animal has no tearing teeth.}
  buckteeth:
    kind: yes-no
    values:
      yes: {sentence: The animal has buck teeth.}
      no: {sentence: The animal has no buck teeth.}
  strainteeth:
    kind: yes-no
    values:
      yes: {sentence: The animal has straining teeth.}
      no: {sentence: The animal has no straining teeth.}
  horns:
    kind: yes-no
    values:
      yes: {sentence: The animal has horns.}
      no: {sentence: The animal has no horns.}
  claws:
    kind: yes-no
    values:
      yes: {sentence: The animal has claws.}
      no: {sentence: The animal has no claws.}
  tusks:
    kind: yes-no
    values:
      yes: {sentence: The animal has tusks.}
      no: {sentence: The animal has no tusks.}
  smelly:
    kind: yes-no
    values:
      yes: {sentence: The animal is smelly.}
      no: {sentence: The animal is not smelly.}
  flys:
    kind: yes-no
    values:
      yes: {sentence: The animal flies.}
      no: {sentence: The animal does not fly.}
  hops:
    kind: yes-no
    values:
      yes: {sentence: The animal hops.}
      no: {sentence: The animal does not hop.}
  swims:
    kind: yes-no
    values:
      yes: {sentence: The animal swims.}
      no: {sentence: The animal does not swim.}
  tunnels:
    kind: yes-no
    values:
      yes: {sentence: The animal tunnels.}
      no: {sentence: The animal does not tunnel.}
  walks:
    kind: yes-no
    values:
      yes: {sentence: The animal walks.}
      no: {sentence: The animal does not walk.}
  fast:
    kind: yes-no
    values:
      yes: {sentence: The animal is fast.}
      no: {sentence: The animal is not fast.}
  slow:
    kind: yes-no
    values:
      yes: {sentence: The animal is slow.}
      no: {sentence: The animal is not slow.}
  strong:
    kind: yes-no
    values:
      yes: {sentence: The animal is strong.}
      no: {sentence: The animal is not strong.}
  weak:
    kind: yes-no
    values:
      yes: {sentence: The animal is weak.}
      no: {sentence: The animal is not weak.}
  muscle:
    kind: yes-no
    values:
      yes: {sentence: The animal is muscular.}
      no: {sentence: The animal is not muscular.}
  bipedal:
    kind: yes-no
    values:
      yes: {sentence: The animal is bipedal.}
      no: {sentence: The animal is not bipedal.}
  quadrapedal:
    kind: yes-no
    values:
      yes: {sentence: The animal is four-footed.}
      no: {sentence: The animal is not four-footed.}
  active:
    kind: yes-no
    values:
      yes: {sentence: The animal is active.}
      no: {sentence: The animal is not active.}
  inactive:
    kind: yes-no
    values:
      yes: {sentence: The animal is inactive.}
      no: {sentence: The animal is not inactive.}
  nocturnal:
    kind: yes-no
    values:
      yes: {sentence: The animal is nocturnal.}
      no: {sentence: The animal is not nocturnal.}
  hibernate:
    kind: yes-no
    values:
      yes: {sentence: The animal hibernates.}
      no: {sentence: The animal does not hibernate.}
  agility:
    kind: yes-no
    values:
      yes: {sentence: The animal is agile.}
      no: {sentence: The animal is not agile.}
  fish:
    kind: yes-no
    values:
      yes: {sentence: The animal eats fish.}
      no: {sentence: The animal does not eat fish.}
  meat:
    kind: yes-no
    values:
      yes: {sentence: The animal eats meat.}
      no: {sentence: The animal does not eat meat.}
  plankton:
    kind: yes-no
    values:
      yes: {sentence: The animal eats plankton.}
      no: {sentence: The animal does not eat plankton.}
  vegetation:
    kind: yes-no
    values:
      yes: {sentence: The animal eats plants.}
      no: {sentence: The animal does not eat plants.}
  insects:
    kind: yes-no
    values:
      yes: {sentence: The animal eats insects.}
      no: {sentence: The animal does not eat insects.}
  forager:
    kind: yes-no
    values:
      yes: {sentence: The animal forages.}
      no: {sentence: The animal does not forage.}
  grazer:
    kind: yes-no
    values:
      yes: {sentence: The animal grazes.}
      no: {sentence: The animal does not graze.}
  hunter:
    kind: yes-no
    values:
      yes: {sentence: The animal hunts.}
      no: {sentence: The animal does not hunt.}
  scavenger:
    kind: yes-no
    values:
      yes: {sentence: The animal scavenges.}
      no: {sentence: The animal does not scavenge.}
  skimmer:
    kind: yes-no
    values:
      yes: {sentence: The animal skims its food.}
      no: {sentence: The animal does not skim its food.}
  stalker:
    kind: yes-no
    values:
      yes: {sentence: The animal stalks prey.}
      no: {sentence: The animal does not stalk prey.}
  newworld:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in the New World.}
      no: {sentence: The animal does not live in the New World.}
  oldworld:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in the Old World.}
      no: {sentence: The animal does not live in the Old World.}
  arctic:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in the Arctic.}
      no: {sentence: The animal does not live in the Arctic.}
  coastal:
    kind: yes-no
    values:
      yes: {sentence: The animal lives on coasts.}
      no: {sentence: The animal does not live on coasts.}
  desert:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in deserts.}
      no: {sentence: The animal does not live in deserts.}
  bush:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in the bush.}
      no: {sentence: The animal does not live in the bush.}
  plains:
    kind: yes-no
    values:
      yes: {sentence: The animal lives on plains.}
      no: {sentence: The animal does not live on plains.}
  forest:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in forests.}
      no: {sentence: The animal does not live in forests.}
  fields:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in fields.}
      no: {sentence: The animal does not live in fields.}
  jungle:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in jungles.}
      no: {sentence: The animal does not live in jungles.}
  mountains:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in mountains.}
      no: {sentence: The animal does not live in mountains.}
  ocean:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in the ocean.}
      no: {sentence: The animal does not live in the ocean.}
  ground:
    kind: yes-no
    values:
      yes: {sentence: The animal lives on the ground.}
      no: {sentence: The animal does not live on the ground.}
  water:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in water.}
      no: {sentence: The animal does not live in water.}
  tree:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in trees.}
      no: {sentence: The animal does not live in trees.}
  cave:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in caves.}
      no: {sentence: The animal does not live in caves.}
  fierce:
    kind: yes-no
    values:
      yes: {sentence: The animal is fierce.}
      no: {sentence: The animal is not fierce.}
  timid:
    kind: yes-no
    values:
      yes: {sentence: The animal is timid.}
      no: {sentence: The animal is not timid.}
  smart:
    kind: yes-no
    values:
      yes: {sentence: The animal is smart.}
      no: {sentence: The animal is not smart.}
  group:
    kind: yes-no
    values:
      yes: {sentence: The animal lives in groups.}
      no: {sentence: The animal does not live in groups.}
  solitary:
    kind: yes-no
    values:
      yes: {sentence: The animal is solitary.}
      no: {sentence: The animal is not solitary.}
  nestspot:
    kind: yes-no
    values:
      yes: {sentence: The animal keeps a nest.}
      no: {sentence: The animal does not keep a nest.}
  domestic:
    kind: yes-no
    values:
      yes: {sentence: The animal is domesticated.}
      no: {sentence: The animal is not domesticated.}
