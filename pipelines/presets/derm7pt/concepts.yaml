# The seven-point checklist as Derm7pt annotates it (Kawahara et al. 2019).
# Sentences that begin alike share tokens in the one-pass readout, which makes it cheaper.
# The VLM never trains on `unrelated`, `subjects` or `synonyms`: they are for the extractor.
version: 1
unrelated: [hairs, ruler, ink, air bubbles, surrounding skin, border, scale, crust, ulceration,
  milia-like cysts, lacunae]
groups:
  pigment_network:
    template: The pigment network is {value}.
    subjects: [network, pigmented network, reticular pattern, reticulation]
    values:
      absent: {synonyms: [There is no pigment network., The lesion has no pigment network.]}
      typical: {synonyms: [regular, uniform]}
      atypical: {synonyms: [irregular]}
  streaks:
    template: The streaks are {value}.
    subjects: [pseudopods, radial streaks, radial lines]
    values:
      absent: {synonyms: [There are no streaks., The lesion has no streaks.]}
      regular: {synonyms: [evenly distributed]}
      irregular: {synonyms: [unevenly distributed]}
  pigmentation:
    template: The pigmentation is {value}.
    subjects: [blotches]
    values:
      absent: {synonyms: [There is no pigmentation., The lesion has no pigmentation.]}
      diffuse regular: {word: diffuse and regular}
      diffuse irregular: {word: diffuse and irregular}
      localized regular: {word: localized and regular, synonyms: [localised and regular]}
      localized irregular: {word: localized and irregular, synonyms: [localised and irregular]}
  regression_structures:
    template: The regression structures are {value}.
    subjects: [regression areas, areas of regression]
    values:
      absent: {synonyms: [There is no regression., The lesion has no regression structures.]}
      blue areas: {word: blue, synonyms: [blue-grey, peppered]}
      white areas: {word: white, synonyms: [scar-like]}
      combinations: {word: both blue and white, synonyms: [blue and white, combined]}
  dots_and_globules:
    template: The dots and globules are {value}.
    subjects: [dots, globules, clods]
    values:
      absent: {synonyms: [There are no dots or globules., The lesion has no dots or globules.]}
      regular: {synonyms: [evenly distributed]}
      irregular: {synonyms: [unevenly distributed]}
  blue_whitish_veil:
    kind: yes-no
    values:
      present:
        sentence: The lesion has a blue-whitish veil.
        synonyms: [The lesion has a blue-white veil., There is a blue-whitish veil.]
      absent:
        sentence: The lesion has no blue-whitish veil.
        synonyms: [The lesion has no blue-white veil., There is no blue-whitish veil.]
  vascular_structures:
    template: The vessels are {value}.
    subjects: [blood vessels, vascular structures, capillaries]
    values:
      absent: {synonyms: [There are no vessels., The lesion has no vessels.]}
      arborizing: {synonyms: [arborising, branching, tree-like]}
      comma: {word: comma-shaped}
      dotted: {synonyms: [pinpoint, dot-like]}
      hairpin: {word: hairpin-shaped, synonyms: [looped]}
      linear irregular: {word: linear and irregular, synonyms: [serpentine]}
      within regression: {word: within regression areas}
      wreath: {word: wreath-shaped, synonyms: [crown-like]}
