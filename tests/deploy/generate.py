"""An ordinary onnxruntime-genai program: prints the tokens and the text that a folder generates."""

import json
import sys

import onnxruntime_genai as genai

PROMPT = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"

model = genai.Model(sys.argv[1])
tokenizer = genai.Tokenizer(model)
prompt = tokenizer.encode(PROMPT)
parameters = genai.GeneratorParams(model)
parameters.set_search_options(max_length=len(prompt) + 32, do_sample=False)
generator = genai.Generator(model, parameters)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
tokens = generator.get_sequence(0)[len(prompt) :]
print(json.dumps({"tokens": tokens.tolist(), "text": tokenizer.decode(tokens)}))
