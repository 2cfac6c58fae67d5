"""The `web` and `miniwob` environments, on Playwright.

`browser` is the process that episodes share, and `session` one episode's tabs. All traffic passes `gateway`, which
applies `addresses` and serves a `site` folder.
"""
