# The kinds of the generated shell tasks, and the words that fill {a} to {h}. Model-written.
# `changes` gives each file's text afterwards: null is a file that is gone, and a name that ends in / is a folder.
# `reworded` is the instruction of a demonstration: like real logs, those show similar work, and not the tasks themselves.
kinds:
  rename:
    instruction: Rename {a}.txt to {b}.txt.
    reworded: Change the name of the file {a}.txt to {b}.txt.
    files: {"{a}.txt": "{c}", "{d}.txt": "{e}"}
    solution: ["mv {a}.txt {b}.txt"]
    changes: {"{a}.txt": null, "{b}.txt": "{c}"}
  # The rest need a look before the action.
  delete-named:
    instruction: Read {a}.txt, and remove the file that it names.
    reworded: "{a}.txt holds the name of a file. Delete that file."
    files: {"{a}.txt": "{b}.dat", "{b}.dat": "{c}", "{d}.dat": "{e}", "{f}.dat": "{g}"}
    solution: ["cat {a}.txt", "rm {b}.dat"]
    changes: {"{b}.dat": null}
  folder-named:
    instruction: Read {a}.txt, and make a folder called what it says.
    reworded: "{a}.txt holds a name. Make a folder with that name."
    files: {"{a}.txt": "{b}", "{c}.txt": "{d}"}
    solution: ["cat {a}.txt", "mkdir {b}"]
    changes: {"{b}/": ""}
  file-named:
    instruction: Read {a}.txt, and touch a file called what it says.
    reworded: "{a}.txt holds a name. Create an empty file with that name."
    files: {"{a}.txt": "{b}.log", "{c}.txt": "{d}.log"}
    solution: ["cat {a}.txt", "touch {b}.log"]
    changes: {"{b}.log": ""}
# None is part of another, so that a search for one finds no second file.
words: >-
  acorn amber anchor apple arrow autumn badge bamboo barley basket beach berry blanket bottle branch bread bridge bronze
  brush butter cabin camel candle canyon carpet carrot castle cedar chair cherry circle cloud clover coffee comet copper
  coral cotton crystal daisy desert diamond dolphin dragon dream eagle engine fabric falcon feather fence field flame
  flower forest fossil garden garlic ginger glacier globe grape gravel guitar hammer harbor helmet honey horizon horse
  island ivory jacket jungle kettle kitten ladder lantern leather lemon lizard magnet mango maple marble meadow melon
  mirror monkey mountain needle nickel novel ocean olive onion orange orbit otter paddle palace paper parrot peach pearl
  pebble pencil pepper piano pillow planet pocket pond potato puzzle rabbit radio ribbon river rocket saddle salmon
  shadow sheep silver snake spider spoon spring stone storm sugar summer sunset temple thunder ticket tiger timber
  tomato tower trumpet tulip tunnel turtle valley velvet violin wagon walnut water whale wheat whistle willow window
  winter wizard wolf yellow zebra
