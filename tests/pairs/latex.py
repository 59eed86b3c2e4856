"""Evaluate the subset of LaTeX that the pairs' docstrings use. Vectors are columns."""

import re
from functools import reduce

import numpy as np
from scipy import special

_TOKEN = re.compile(
    r"\\operatorname\{\w+\}|\\(?:sum|prod|max)_i|\\Gamma_d|I_0"
    r"|(?:\\[A-Za-z]+|[A-Za-z])(?:_[iy])?'?|\d+|\S"
)
_TERM_DELIMITERS = {"+", "-", ")", "}", ",", r"\rvert", ""}
_ROW_REDUCTIONS = {r"\sum_i": np.sum, r"\prod_i": np.prod, r"\max_i": np.max}


def _beta(*shapes):
    return special.gamma(shapes).prod() / special.gamma(np.sum(shapes))


def _multinomial_coefficient(n, k):
    parts = k if np.ndim(k) else np.array([k, n - k])
    return special.gamma(n + 1) / special.gamma(parts + 1).prod()


def _multiply(a, b):
    product = a @ b if np.ndim(a) and np.ndim(b) else a * b
    return product.item() if np.shape(product) == (1, 1) else product


def _power(base, exponent):
    return np.linalg.matrix_power(base, int(exponent)) if np.ndim(base) else base**exponent


_FUNCTIONS = {
    "B": _beta,
    "I_0": special.i0,
    r"\Gamma": special.gamma,
    r"\cos": np.cos,
    r"\det": np.linalg.det,
    r"\exp": np.exp,
    r"\log": np.log,
    r"\max": max,
    r"\operatorname{atan2}": np.arctan2,
    r"\sin": np.sin,
    r"\sqrt": np.sqrt,
}
_BINARY_FUNCTIONS = {r"\frac": np.divide, r"\tfrac": np.divide, r"\binom": _multinomial_coefficient}


def evaluate_formula(formula, symbols):
    """A callable symbol is a function, and ``x_i`` is row ``i`` of the ``N`` in ``x``."""
    tokens = _TOKEN.findall(re.sub(r"\\[bB]ig|\\,", " ", formula))
    parser = _Parser([*tokens, ""], {r"\pi": np.pi} | _FUNCTIONS | symbols)
    value = parser.parse_expression()
    parser.expect("")
    return value


class _Parser:
    def __init__(self, tokens, symbols):
        self.tokens, self.symbols, self.position, self.row = tokens, symbols, 0, None

    def read_token(self):
        self.position += 1
        return self.tokens[self.position - 1]

    def accept(self, token):
        return self.tokens[self.position] == token and self.read_token() == token

    def expect(self, token):
        assert self.accept(token), f"expected {token!r} before {self.tokens[self.position :]}"

    def parse_expression(self):
        value = -self.parse_term() if self.accept("-") else self.parse_term()
        while self.tokens[self.position] in ("+", "-"):
            value = (
                value + self.parse_term() if self.read_token() == "+" else value - self.parse_term()
            )
        return value

    def parse_term(self):
        factors = []
        while self.tokens[self.position] not in _TERM_DELIMITERS:
            factors.append(1 / self.parse_factor() if self.accept("/") else self.parse_factor())
        return reduce(_multiply, factors)

    def parse_factor(self):
        value = self.parse_atom()
        if self.accept("!"):
            return special.gamma(value + 1)
        if self.accept("^"):
            return value.T if self.accept(r"\top") else _power(value, self.parse_atom())
        return value

    def parse_atom(self):
        token = self.read_token()
        if token.isdigit():
            return float(token)
        if closing := {"(": ")", "{": "}", r"\lvert": r"\rvert"}.get(token):
            value = self.parse_expression()
            self.expect(closing)
            return abs(value) if token == r"\lvert" else value
        if token in _BINARY_FUNCTIONS:
            return _BINARY_FUNCTIONS[token](self.parse_atom(), self.parse_atom())
        if token in _ROW_REDUCTIONS:
            start, terms = self.position, []
            for row in range(self.symbols["N"]):
                self.position, self.row = start, row
                terms.append(self.parse_term())
            self.row = None
            return _ROW_REDUCTIONS[token](terms, axis=0)
        if token.endswith("_i"):
            return self.symbols[token.removesuffix("_i")][self.row]
        value = self.symbols[token]
        return value(*self.parse_arguments()) if callable(value) else value

    def parse_arguments(self):
        if not self.accept("("):
            return [self.parse_atom()]
        values = [self.parse_expression()]
        while self.accept(","):
            values.append(self.parse_expression())
        self.expect(")")
        return values
