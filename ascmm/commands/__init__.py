"""The commands, a module each: parse, call the library, print."""
