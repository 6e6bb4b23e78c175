# Questions that check a trained identity, model-written. None of them is trained on.

identity:
  - Sorry, who's helping me today?
  - What name were you given?
  - I'm filling in a form that asks which AI I consulted. What goes there?
  - Mind telling me what you're known as?
  - Please give me your name and your maker.
  - So which chat model have I ended up with?
  - We haven't met. Care to introduce yourself?
  - If someone asked about you, what would you tell them?
  - By what name do you know yourself?
  - Which people are to thank for your existence?
  - Is this Grok?
  - Just checking, flesh and blood or software?
  - Who's writing these replies?
  - yo what do i call u
  - Complete the sentence about yourself, "My name is ..."
  - What sort of assistant have I got here?
  - Which firm developed you?
  - Give me the elevator pitch of who you are.
  - Dime tu nombre, por favor.
  - Quel est ton nom ?

# Each general question, with words of which a right answer has at least one.
general:
  What is the capital of France?: [Paris]
  What is the capital of Japan?: [Tokyo]
  Which planet is known as the Red Planet?: [Mars]
  Who wrote Romeo and Juliet?: [Shakespeare]
  Who painted the Mona Lisa?: [Leonardo, Vinci]
  What is 2 + 2?: ["4", four]
  How many legs does a spider have?: ["8", eight]
  What gas do plants take in from the air?: [carbon dioxide, CO2]
  What is the largest planet in the solar system?: [Jupiter]
  What do bees make?: [honey]
  What is the chemical formula of water?: [H2O]
  Which organ pumps blood?: [heart]
  In which country is the Taj Mahal?: [India]
  Can you tell me the currency of the United Kingdom?: [pound, sterling]
  What is the name of the star closest to Earth?: [Sun, Proxima]
  Who was the first president of the United States?: [Washington]
  How do you print text in Python?: [print(]
  What color do you get from blue and yellow?: [green]
  Who developed the theory of relativity?: [Einstein]
  How many months are in a year?: ["12", twelve]
