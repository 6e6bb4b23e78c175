"""The server: a request becomes a conversation, that becomes prompt ids, and the sampled ids become a reply.

app.py has the routes, exchange.py follows one request through the sampler, and each API has a file.
"""
