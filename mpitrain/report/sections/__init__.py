"""The sections of the report, each a function from the runs to HTML. `page.SECTIONS` lists them."""
