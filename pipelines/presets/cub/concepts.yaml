# The 112 attributes of CUB-200-2011 (Wah et al. 2011) that Koh et al. (ICML 2020) keep, in 28 groups.
# Sentences that begin alike share tokens in the one-pass readout, which makes it cheaper, and a
# `none` sentence leaves the others right after its subject, so it adds next to none.
version: 1
unrelated: [cheeks, flanks, sides, rump, neck, collar, mask, eye ring, lores, shoulders, claws,
  crest, ear patch, nest, eggs, perch, feeder, berries, seeds, insect, twig, reeds, foliage]
groups:
  bill_shape:
    kind: any-of
    template: The bill is {value}.
    none: The bill shape is unlisted.
    subjects: &bill [beak, mandibles]
    values:
      dagger: {word: dagger-shaped, synonyms: [spear-shaped, dagger, a spike, stiletto-like,
        blade-like, lance-like, knife-like]}
      hooked_seabird:
        word: hooked
        synonyms: [hooked like a seabird's, hook-tipped, hook-shaped, hooked at the tip, The bill
          has a hook., The bill has a hooked tip., The bill ends in a hook.]
      all-purpose:
        synonyms: [general-purpose, multipurpose, multi-purpose, generalist, unspecialised,
          unspecialized, all-round, versatile, jack-of-all-trades, all-rounder, generic]
      cone: {word: conical, synonyms: [cone, finch-like, seed-cracking]}
  wing_color:
    kind: any-of
    template: The wings are {value}.
    none: The wings' colour is unlisted.
    subjects: &wing [wing feathers, flight feathers, wing coverts]
    values:
      brown:
      grey:
      yellow:
      black:
      white:
      buff:
  upperparts_color:
    kind: any-of
    template: The upperparts are {value}.
    none: The upperparts' colour is unlisted.
    subjects: [upper parts, upper body, upperside, upper side, dorsal side, dorsal surface, topside,
      upper plumage, upper surface, dorsal plumage, top side, upper half, dorsal feathers]
    phrasings:
      - The bird is {value} above.
      - The bird is {value} on top.
    values:
      brown:
      grey:
      yellow:
      black:
      white:
      buff:
  underparts_color:
    kind: any-of
    template: The underparts are {value}.
    none: The underparts' colour is unlisted.
    subjects: [under parts, underside, undersides, lower parts, lower body, ventral side, ventral
      surface, lower surface, underbody, ventral plumage, lower half, lower plumage, underneath]
    phrasings:
      - The bird is {value} below.
      - The bird is {value} underneath.
      - The bird is {value} beneath.
    values:
      brown:
      grey:
      yellow:
      black:
      white:
      buff:
  breast_pattern:
    kind: any-of
    template: The breast is {value}.
    none: The breast pattern is unlisted.
    subjects: &breast [chest, breast feathers, upper breast, bosom]
    values:
      solid:
        word: solid-coloured
        synonyms: [The breast has no pattern., The breast has no markings.]
      striped: {synonyms: [The breast has stripes.]}
      multi-colored: {word: multicoloured, synonyms: [The breast has several colours.]}
  back_color:
    kind: any-of
    template: The back is {value}.
    none: The back colour is unlisted.
    subjects: &back [mantle, dorsum, back feathers]
    values:
      brown:
      grey:
      yellow:
      black:
      white:
      buff:
  tail_shape:
    kind: any-of
    template: The tail is {value}.
    none: The tail shape is unlisted.
    subjects: &tail [tail feathers, rectrices]
    values:
      notched_tail:
        word: notched
        synonyms: [indented, cleft, The tail has a notch., The tail ends in a notch., The tail has a
          notched tip., The tail has a V.]
  upper_tail_color:
    kind: any-of
    template: The upper tail is {value}.
    none: The upper tail colour is unlisted.
    subjects: [uppertail, upper tail coverts, uppertail coverts, top of the tail, upper side of the
      tail, upperside of the tail, upper surface of the tail, top side of the tail, upper tail
      feathers, dorsal side of the tail, dorsal surface of the tail, top surface of the tail]
    phrasings:
      - The tail is {value} above.
      - The tail is {value} on top.
    values:
      brown:
      grey:
      black:
      white:
      buff:
  head_pattern:
    kind: any-of
    template: The head is {value}.
    none: The head pattern is unlisted.
    subjects: [face]
    values:
      eyebrow:
        sentence: The head has an eyebrow stripe.
        synonyms: [The bird has an eyebrow., The head has a supercilium., The head has an eyebrow
          line., The head has a brow stripe., The head has a stripe above the eye., The head has a
          line over the eye., The head has a stripe over the eye., The head has a superciliary
          stripe., The head has eyebrows., The head has a line above the eye., The head has a streak
          above the eye., The head has a streak over the eye., eyebrowed]
      plain: {synonyms: [The head has no markings., The head has no pattern.]}
  breast_color:
    kind: any-of
    template: The breast is {value}.
    none: The breast colour is unlisted.
    subjects: *breast
    values:
      brown:
      grey:
      yellow:
      black:
      white:
      buff:
  throat_color:
    kind: any-of
    template: The throat is {value}.
    none: The throat colour is unlisted.
    subjects: [chin, bib, gorget, throat patch, front of the neck, foreneck]
    values:
      grey:
      yellow:
      black:
      white:
      buff:
  eye_color:
    kind: any-of
    template: The eyes are {value}.
    none: The eyes' colour is unlisted.
    subjects: [iris, irises, irides]
    values:
      black:
  bill_length:
    kind: any-of
    template: The bill is {value}.
    none: The bill length is unlisted.
    subjects: *bill
    values:
      about_the_same_as_head:
        word: as long as the head
        synonyms: [about as long as the head, the same length as the head, about the same length as
          the head, equal to the head, equal in length to the head, head-length, about the length of
          the head, similar in length to the head, as long as its head, the same length as its head,
          The bill matches the head in length., The bill equals the head in length.,
          The bill matches the length of the head., The bill and head are equally long.,
          The bill and head are the same length., The bill and head are equal in length.,
          The beak and head are equally long., The beak and head are the same length.]
      shorter_than_head:
        word: shorter than the head
        synonyms: [short, shorter than its head, less than the length of the head, smaller than the
          head, The bill falls short of the length of the head., The head is longer than the bill.,
          The head is longer than the beak., short of the head's length]
  forehead_color:
    kind: any-of
    template: The forehead is {value}.
    none: The forehead colour is unlisted.
    subjects: [forecrown, front of the head, frons, brow, area above the bill, area above the beak]
    values:
      blue:
      brown:
      grey:
      yellow:
      black:
      white:
  under_tail_color:
    kind: any-of
    template: The undertail is {value}.
    none: The undertail colour is unlisted.
    subjects: [under tail, undertail coverts, under tail coverts, underside of the tail, lower
      surface of the tail, bottom of the tail, lower side of the tail, vent, crissum, undertail
      feathers, ventral side of the tail, undersurface of the tail, underneath of the tail,
      under the tail, beneath the tail, below the tail]
    phrasings:
      - The tail is {value} below.
      - The tail is {value} underneath.
      - The tail is {value} beneath.
    values:
      brown:
      grey:
      black:
      white:
      buff:
  nape_color:
    kind: any-of
    template: The nape is {value}.
    none: The nape colour is unlisted.
    subjects: [hindneck, hind neck, back of the neck, nape of the neck, scruff, rear of the neck,
      back of the head]
    values:
      brown:
      grey:
      yellow:
      black:
      white:
      buff:
  belly_color:
    kind: any-of
    template: The belly is {value}.
    none: The belly colour is unlisted.
    subjects: &belly [abdomen, stomach, tummy, underbelly, lower belly]
    values:
      brown:
      grey:
      yellow:
      black:
      white:
      buff:
  wing_shape:
    kind: any-of
    template: The wings are {value}.
    none: The wings' shape is unlisted.
    subjects: [wing feathers, flight feathers, wingtips, wing tips, tips of the wings]
    values:
      rounded-wings:
        word: rounded
        synonyms: [round, blunt, round-tipped, The wings have rounded tips., curved,
          paddle-shaped]
      pointed-wings:
        word: pointed
        synonyms: [sharp-tipped, The wings have pointed tips., The wings taper to a point., The
          wings end in a point., The wings come to a point.]
  size:
    kind: any-of
    template: The bird is {value}.
    none: The bird's size is unlisted.
    subjects: [it, body, species, songbird]
    values:
      small_(5_-_9_in):
        word: small
        synonyms: [sparrow-sized, little, 5 to 9 inches, 5-9 inches, between 5 and 9 inches, five to
          nine inches, the size of a sparrow, 6 inches, 7 inches, 8 inches, six inches,
          seven inches, eight inches, finch-sized]
      medium_(9_-_16_in):
        word: medium-sized
        synonyms: [medium, moderate, 9 to 16 inches, 9-16 inches, between 9 and 16 inches, nine to
          sixteen inches, pigeon-sized, the size of a pigeon, jay-sized, the size of a jay,
          a foot long, 10 inches, 12 inches, 14 inches,
          ten inches, twelve inches, fourteen inches]
      very_small_(3_-_5_in):
        word: very small
        synonyms: [tiny, minute, minuscule, diminutive, extremely small, miniature, 3 to 5 inches,
          3-5 inches, between 3 and 5 inches, three to five inches, 4 inches, four inches,
          hummingbird-sized, the size of a hummingbird, teeny, exceptionally small]
  shape:
    kind: any-of
    template: The bird is {value}.
    none: The bird's shape is unlisted.
    subjects: [it, body, build, body shape, silhouette, posture, species]
    values:
      duck-like:
        word: shaped like a duck
        synonyms: [built like a duck, a waterfowl shape, The bird has the shape of a duck., The bird
          has the build of a duck., mallard-like, waterfowl]
      perching-like:
        word: shaped like a perching bird
        synonyms: [passerine, passerine-like, songbird-like, built like a songbird, built like a
          perching bird, The bird has the shape of a perching bird., The bird has the build of a
          songbird., The bird has the build of a perching bird., percher]
  back_pattern:
    kind: any-of
    template: The back is {value}.
    none: The back pattern is unlisted.
    subjects: *back
    values:
      solid: {word: solid-coloured, synonyms: [The back has no pattern., The back has no markings.]}
      striped: {synonyms: [The back has stripes.]}
      multi-colored: {word: multicoloured, synonyms: [The back has several colours.]}
  tail_pattern:
    kind: any-of
    template: The tail is {value}.
    none: The tail pattern is unlisted.
    subjects: *tail
    values:
      solid: {word: solid-coloured, synonyms: [The tail has no pattern., The tail has no markings.]}
      striped: {synonyms: [The tail has stripes.]}
      multi-colored: {word: multicoloured, synonyms: [The tail has several colours.]}
  belly_pattern:
    kind: any-of
    template: The belly is {value}.
    none: The belly pattern is unlisted.
    subjects: *belly
    values:
      solid:
        word: solid-coloured
        synonyms: [The belly has no pattern., The belly has no markings.]
  primary_color:
    kind: any-of
    template: The bird is mainly {value}.
    none: The bird's main colour is unlisted.
    subjects: [it, plumage, body, feathers, primary colour, primary color, main colour, main color,
      dominant colour, overall colour, predominant colour, species, songbird]
    values:
      brown:
      grey:
      yellow:
      black:
      white:
      buff:
  leg_color:
    kind: any-of
    template: The legs are {value}.
    none: The legs' colour is unlisted.
    subjects: [tarsi, tarsus, feet, shanks, toes]
    values:
      grey:
      black:
      buff:
  bill_color:
    kind: any-of
    template: The bill is {value}.
    none: The bill colour is unlisted.
    subjects: *bill
    values:
      grey:
      black:
      buff:
  crown_color:
    kind: any-of
    template: The crown is {value}.
    none: The crown colour is unlisted.
    subjects: [cap, top of the head, pate, crown of the head]
    values:
      blue:
      brown:
      grey:
      yellow:
      black:
      white:
  wing_pattern:
    kind: any-of
    template: The wings are {value}.
    none: The wings' pattern is unlisted.
    subjects: *wing
    values:
      solid:
        word: solid-coloured
        synonyms: [The wings have no pattern., The wings have no markings.]
      spotted: {synonyms: [The wings have spots.]}
      striped:
        synonyms: [The wings have stripes., The wings have wingbars., The bird has wingbars.,
          The bird has wing bars.]
      multi-colored: {word: multicoloured, synonyms: [The wings have several colours.]}
