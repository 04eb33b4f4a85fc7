"""The examples of docs/python.md at commit 40673a5. Do not adapt it to later changes."""

# ruff: noqa
import kvchat

engine = kvchat.load("HuggingFaceTB/SmolLM2-360M-Instruct", strategy="paged", quantize="q8")
brief = kvchat.Options(temperature=0, max_tokens=60)

print(engine.complete("Why is the sky blue?", brief).text)

for text in engine.stream("Once upon a time", brief, raw=True):
    print(text, end="")

for reply in engine.complete_many(["One?", "Two?"], brief, samples=2):
    print(reply if isinstance(reply, kvchat.UsageError) else reply.text)

streams = [engine.stream(f"Name {count} rivers.", brief) for count in (2, 3, 4)]
print([stream.finish().text for stream in streams])

streams = engine.stream_samples("Name a river.", brief, samples=3)
while streams := [stream for stream in streams if not stream.is_done]:
    engine.advance(streams)  # one round of work
    print([delta.answer for stream in streams if (delta := stream.poll())], engine.count_replies())

chat = engine.converse(system="Answer in one line.")
chat.send("Name a river.", brief)
chat.retry(kvchat.Options(temperature=1, max_tokens=5))
chat.continue_reply(brief)
engine.switch_strategy("static-masked")  # the cached tokens come along
print(chat.send("How long is it?", brief).text, chat.messages)
chat.undo()

chat.transcript.save("river.json")
chat.save_cache("river.kv")

later = engine.converse(transcript=kvchat.Transcript.load("river.json"))
later.load_cache("river.kv")  # optional: it saves the prefill

manual = open("manual.txt").read()
reply = engine.complete(f"{manual}\nHow do I reset it?", brief)
engine.save_cache("manual.kv", reply.prompt_ids)

engine.load_cache("manual.kv")  # in a later run
print(engine.complete(f"{manual}\nHow do I clean it?", brief).cached_tokens)
