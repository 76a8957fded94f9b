"""How models write reasoning and tool calls: a parser that reads those formats, and grammars that enforce them."""

from greenroom.frontend.formats.catalog import REASONING_FORMATS, TOOL_FORMATS
from greenroom.frontend.formats.descriptions import Structure, Tool
from greenroom.frontend.formats.lark import convert_gbnf, structure_grammar
from greenroom.frontend.formats.output_format import OutputFormat
from greenroom.frontend.formats.pieces import Parser, Piece

__all__ = [
    "REASONING_FORMATS",
    "TOOL_FORMATS",
    "OutputFormat",
    "Parser",
    "Piece",
    "Structure",
    "Tool",
    "convert_gbnf",
    "structure_grammar",
]
