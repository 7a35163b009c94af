//! Finds the lexemes that could read on where another one starts, by running a lexer like llguidance's on all text.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use llguidance::derivre::raw::{DerivCache, ExprSet};
use llguidance::derivre::{AlphabetInfo, ExprRef, RegexAst, RegexBuilder};

use super::Expr;

/// About a tenth of a second.
const MAX_WORK: u64 = 500_000;
/// Larger counts of repeats are taken as unbounded. That only finds more overlaps, and saves a state for each count.
const MAX_COUNT: u32 = 8;
/// More than there are digits and kinds of whitespace.
const MANY_BYTES: usize = 16;
/// The first byte of the characters after Latin-1.
const OTHER_SCRIPTS: u8 = 0xC4;

/// What may follow what. A rule returns to any of its callers here, so the graph allows more than the grammar.
pub struct Graph<'a> {
    /// Each node's successors. Rule `r` starts at node `2 r`, and ends at the next.
    edges: Vec<Vec<usize>>,
    start: usize,
    /// The nodes that read a lexeme before they go on.
    pub lexemes: BTreeMap<usize, &'a mut Expr>,
}

impl<'a> Graph<'a> {
    pub fn new(parsed: &'a mut [Expr], start: usize) -> Self {
        let mut graph = Self { edges: vec![Vec::new(); 2 * parsed.len()], start: 2 * start, lexemes: BTreeMap::new() };
        for (rule, body) in parsed.iter_mut().enumerate() {
            graph.connect(2 * rule, body, 2 * rule + 1);
        }
        graph
    }

    fn node(&mut self) -> usize {
        self.edges.push(Vec::new());
        self.edges.len() - 1
    }

    fn connect(&mut self, from: usize, expr: &'a mut Expr, to: usize) {
        match expr {
            Expr::Rule(rule) => {
                self.edges[from].push(2 * *rule);
                self.edges[2 * *rule + 1].push(to);
            }
            Expr::AnyOf(options) => {
                for option in options {
                    self.connect(from, option, to);
                }
            }
            Expr::Sequence(items) => {
                let mut before = from;
                for item in items {
                    let after = self.node();
                    self.connect(before, item, after);
                    before = after;
                }
                self.edges[before].push(to);
            }
            Expr::Repeat(part, min, max) => {
                let [before, after] = [self.node(), self.node()];
                self.edges[from].extend([Some(before), (*min == 0).then_some(to)].into_iter().flatten());
                self.edges[after].extend([Some(to), (*max > 1).then_some(before)].into_iter().flatten());
                self.connect(before, part, after);
            }
            lexeme => {
                let node = self.node();
                self.edges[from].push(node);
                self.edges[node].push(to);
                self.lexemes.insert(node, lexeme);
            }
        }
    }
}

/// The lexemes that are being read, by node, and what is left of each.
type State = Vec<(usize, ExprRef)>;

pub struct Overlap {
    pub starts_with_letters: bool,
}

/// Its functions give `None` once they have taken too long.
pub struct Lexer<'a> {
    graph: &'a Graph<'a>,
    of_node: HashMap<usize, ExprRef>,
    regexes: ExprSet,
    /// One byte for each class of those that no lexeme tells apart.
    bytes: Vec<u8>,
    derivatives: DerivCache,
    transitions: HashMap<ExprRef, Vec<(u8, ExprRef)>>,
    /// Of all lexers for this grammar.
    work: &'a mut u64,
}

impl<'a> Lexer<'a> {
    pub fn new(graph: &'a Graph<'a>, bodies: &[Expr], work: &'a mut u64) -> Option<Self> {
        let mut builder = Builder { bodies, regexes: RegexBuilder::new(), of_rule: HashMap::new() };
        let roots: Vec<_> = graph.lexemes.values().map(|lexeme| builder.regex(lexeme)).collect::<Option<_>>()?;
        // A grammar may have no lexeme, and the compressor needs one.
        let roots = [&roots[..], &[ExprRef::EMPTY_STRING]].concat();
        let (alphabet, regexes, roots) = AlphabetInfo::from_exprset(builder.regexes.into_exprset(), &roots);
        *work += regexes.cost() + graph.edges.len() as u64;
        Some(Self {
            graph,
            of_node: graph.lexemes.keys().copied().zip(roots).collect(),
            regexes,
            bytes: BTreeMap::from_iter((0..=u8::MAX).map(|byte| (alphabet.map(byte), byte))).into_values().collect(),
            derivatives: DerivCache::new(),
            transitions: HashMap::new(),
            work,
        })
    }

    /// By node.
    pub fn overlaps(&mut self) -> Option<HashMap<usize, Overlap>> {
        let mut overlaps = HashSet::new();
        let mut seen = HashSet::new();
        // The bytes that may follow each set of lexemes that end together.
        let mut followers = HashMap::<Vec<usize>, BTreeSet<u8>>::new();
        let mut pending = Vec::from_iter(self.begin_after(&[self.graph.start]).into_values());
        while let Some(state) = pending.pop() {
            if *self.work > MAX_WORK {
                return None;
            }
            if !seen.insert(state.clone()) {
                continue;
            }
            let ended = state.iter().filter(|&&(_, rest)| self.regexes.is_nullable(rest)).map(|&(node, _)| node);
            let following = followers.entry(ended.collect()).or_insert_with_key(|ended| {
                let (bytes, states): (_, Vec<_>) = self.begin_after(ended).into_iter().unzip();
                pending.extend(states);
                bytes
            });
            for (byte, next) in self.advance(&state) {
                if following.contains(&byte) {
                    overlaps.extend(next.iter().map(|&(node, _)| node));
                } else {
                    pending.push(next);
                }
            }
        }
        Some(overlaps.into_iter().map(|node| (node, self.describe(node))).collect())
    }

    fn describe(&mut self, node: usize) -> Overlap {
        let regex = self.of_node[&node];
        let is_first = |&byte: &u8| self.derivatives.derivative(&mut self.regexes, regex, byte) != ExprRef::NO_MATCH;
        let first = Vec::from_iter((0..=u8::MAX).filter(is_first));
        Overlap { starts_with_letters: first.len() > MANY_BYTES || first.last() >= Some(&OTHER_SCRIPTS) }
    }

    /// Advances the lexemes that may come next after `nodes`.
    fn begin_after(&mut self, nodes: &[usize]) -> BTreeMap<u8, State> {
        let mut seen = BTreeSet::new();
        let mut pending = nodes.to_vec();
        while let Some(node) = pending.pop() {
            let edges = &self.graph.edges[node];
            *self.work += edges.len() as u64;
            let may_be_empty = |next: &usize| self.of_node.get(next).is_none_or(|&own| self.regexes.is_nullable(own));
            pending.extend(edges.iter().copied().filter(|&next| seen.insert(next)).filter(may_be_empty));
        }
        self.advance(&seen.into_iter().filter_map(|node| Some((node, *self.of_node.get(&node)?))).collect())
    }

    /// The state after each byte that some lexeme can read.
    fn advance(&mut self, state: &State) -> BTreeMap<u8, State> {
        let mut states = BTreeMap::<u8, State>::new();
        let cost = self.regexes.cost();
        for &(node, regex) in state {
            let transitions = self.transitions.entry(regex).or_insert_with(|| {
                let after = |&byte| (byte, self.derivatives.derivative(&mut self.regexes, regex, byte));
                self.bytes.iter().map(after).filter(|&(_, rest)| rest != ExprRef::NO_MATCH).collect()
            });
            *self.work += 1 + transitions.len() as u64;
            for &mut (byte, rest) in transitions {
                states.entry(byte).or_default().push((node, rest));
            }
        }
        *self.work += self.regexes.cost() - cost;
        states
    }
}

struct Builder<'a> {
    bodies: &'a [Expr],
    regexes: RegexBuilder,
    of_rule: HashMap<usize, ExprRef>,
}

impl Builder<'_> {
    fn regex(&mut self, expr: &Expr) -> Option<ExprRef> {
        let parts = expr.parts().iter().map(|part| self.regex(part).map(RegexAst::ExprRef));
        let mut parts: Vec<_> = parts.collect::<Option<_>>()?;
        let ast = match expr {
            Expr::Text(text) => RegexAst::Literal(text.clone()),
            Expr::Class(class) => RegexAst::Regex(class.clone()),
            Expr::Sequence(_) | Expr::Lexeme(_) => RegexAst::Concat(parts),
            Expr::AnyOf(_) => RegexAst::Or(parts),
            Expr::Repeat(_, min, max @ ..=MAX_COUNT) => RegexAst::Repeat(parts.remove(0).into(), *min, *max),
            Expr::Repeat(_, min, _) => RegexAst::Repeat(parts.remove(0).into(), 1.min(*min), Expr::UNBOUNDED),
            Expr::Rule(rule) => {
                let regex = self.of_rule.get(rule).copied().map_or_else(|| self.regex(&self.bodies[*rule]), Some)?;
                self.of_rule.insert(*rule, regex);
                return Some(regex);
            }
        };
        // llguidance reports a class that is invalid.
        self.regexes.mk(&ast).ok().filter(|_| self.regexes.exprset().cost() <= MAX_WORK)
    }
}
