use std::collections::BTreeSet;

use fastrand::Rng;
use tokenmill_common::Constraint;

use super::*;
use crate::format::Thinking;
use crate::grammar::Grammar;
use crate::grammar::tests::{END, allowed, check, compile};

#[test]
fn gbnf_is_understood() {
    let source = r#"# Sums. ::= in a comment is not a rule.
        root ::= sum-of ( "=" [^0-9\n/-]{1,2} | )
        sum-of ::= term
            ("+" term)*
        term ::= [0-9]+ | "(" sum-of ")" | "\x41\u00e9#" ."#;
    check(Grammar::Source(source.into()), &["1+(20+3)", "7=ab", "Aé#!"], &["1+", "7=1", "7=abc", "7=-", "(1"]);
}

#[test]
fn a_broken_grammar_is_refused_with_its_cause() {
    for (source, cause) in [
        ("root ::= missing", "`missing` is not defined"),
        ("root ::= \"a\"\nroot ::= \"b\"", "defined twice"),
        ("root ::= (\"a\"", "without its `)`"),
        ("root ::= \"a\")", "stray `)`"),
        ("root ::= \"a", "stray `\"`"),
        ("root ::= * \"a\"", "stray `*`"),
        ("root ::= ::= \"a\"", "must follow a rule's name"),
        ("root ::= \"a\"{3,2}", "`{3,2}` is no count"),
        ("root ::= \"a\"{1,2,3}", "`{1,2,3}` is no count"),
    ] {
        let error = to_lark(source).unwrap_err().to_string();
        assert!(error.contains(cause), "{source}: {error}");
    }
}

#[test]
fn a_longer_match_hides_no_shorter_one() {
    let conditions = r#"root ::= comparison | column " IN (" root ")" | column " " "ASC"
        comparison ::= column (" = " | " AND ") [0-9]+ "0"
        column ::= [a-z]+"#;
    check(
        Grammar::Source(conditions.into()),
        &["a IN (b = 10)", "a ASC", "a IN (b IN (c AND 100))"],
        &["a IN (b = 1)"],
    );
}

#[test]
fn a_long_output_does_not_fill_the_parser() {
    let long = "ab ".repeat(1000);
    for source in [
        r#"root ::= "<" root ">" | text
           text ::= [ab ] text | """#,
        r#"root ::= "<" root ">" | item (" " root)?
           item ::= [ab]*"#,
        r#"root ::= node*
           node ::= text | "<" node* ">"
           text ::= [^<>]+"#,
        r#"root ::= text ("<" root ">")? text
           text ::= [^<>]*"#,
        r#"root ::= "<" root ">" | item{1,2000}
           item ::= [a-z]+ " "? | "(" item ")""#,
    ] {
        check(Grammar::Source(source.into()), &[&format!("<{long}>")], &["<a"]);
    }
}

#[test]
fn splitting_does_not_grow_a_grammar_without_bound() {
    let calls = |rule: &str| vec![rule; 100].join("|");
    let copied = format!("r0 ::= {}\nr1 ::= {}\nr2 ::= \"a\" | \"aa{}\"", calls("r1"), calls("r2"), "b".repeat(2500));
    let doubled = String::from_iter((0..30).map(|at| format!("r{at} ::= r{0} r{0}\n", at + 1))) + "r30 ::= [a(]*";
    for rules in [copied, doubled] {
        let source = format!("root ::= r0 \"a\" nest\nnest ::= \"(\" nest? \")\"\n{rules}");
        assert!(to_lark(&source).unwrap().len() < 3 * source.len());
    }
}

#[test]
fn only_lexemes_that_overlap_are_split() {
    let lark = to_lark(
        r#"root ::= "[" root "]" | "true" | string
        string ::= "'" [^']* "'" ws
        ws ::= ([ \n] ws)?"#,
    );
    assert!(lark.unwrap().contains("rule0: \"[\" rule0 \"]\" | \"true\" | RULE1\n"));
}

/// `é` and `è` share their first byte.
const ALPHABET: [&str; 4] = ["a", "b", "é", "è"];
const MAX_LEN: usize = 5;
const RULES: [&str; 4] = ["root", "x", "y", "z"];

/// A grammar's texts of up to `MAX_LEN` characters.
type Language = BTreeSet<String>;
/// Gives an expression's language from those of the rules.
type Meaning = Box<dyn Fn(&[Language]) -> Language>;

fn concatenated(first: &Language, second: &Language) -> Language {
    let fits = |a: &String, b: &String| a.chars().count() + b.chars().count() <= MAX_LEN;
    first.iter().flat_map(|a| second.iter().filter(move |b| fits(a, b)).map(move |b| format!("{a}{b}"))).collect()
}

/// It names only the rules from `first_rule` on.
fn random_expr(rng: &mut Rng, depth: usize, first_rule: usize) -> (String, Meaning) {
    let fixed = |texts: Language| Box::new(move |_: &[Language]| texts.clone()) as Meaning;
    match rng.usize(..if depth == 0 { 3 } else { 8 }) {
        0 if first_rule < RULES.len() => {
            let rule = rng.usize(first_rule..RULES.len());
            (RULES[rule].into(), Box::new(move |rules| rules[rule].clone()))
        }
        0 | 1 => {
            let text = String::from_iter((0..rng.usize(..4)).map(|_| ALPHABET[rng.usize(..4)]));
            (format!("\"{text}\""), fixed([text].into()))
        }
        2 => {
            let members = [(); 2].map(|()| ALPHABET[rng.usize(..4)]);
            (format!("[{}]", members.concat()), fixed(members.map(String::from).into()))
        }
        3 => {
            let (text, once) = random_expr(rng, depth - 1, first_rule);
            let operators =
                [("*", 0..=MAX_LEN), ("+", 1..=MAX_LEN), ("?", 0..=1), ("{1,2}", 1..=2), ("{2,}", 2..=MAX_LEN)];
            let (operator, counts) = rng.choice(operators).unwrap();
            let meaning = move |rules: &[Language]| {
                let once = once(rules);
                let powers =
                    std::iter::successors(Some([String::new()].into()), |so_far| Some(concatenated(so_far, &once)));
                powers.take(counts.end() + 1).skip(*counts.start()).flatten().collect()
            };
            (format!("({text}){operator}"), Box::new(meaning))
        }
        kind => {
            let [(first_text, first), (second_text, second)] =
                [(); 2].map(|()| random_expr(rng, depth - 1, first_rule));
            match kind {
                4 | 5 => {
                    (format!("({first_text} | {second_text})"), Box::new(move |rules| &first(rules) | &second(rules)))
                }
                _ => (
                    format!("{first_text} {second_text}"),
                    Box::new(move |rules| concatenated(&first(rules), &second(rules))),
                ),
            }
        }
    }
}

/// Adds the texts that start with `prefix`, which `constraint` has accepted.
fn collect_texts(mut constraint: Box<dyn Constraint>, prefix: &[u8], texts: &mut Language) {
    let is_full = str::from_utf8(prefix).is_ok_and(|text| text.chars().count() == MAX_LEN);
    for token in allowed(&mut *constraint) {
        if token == END {
            texts.insert(String::from_utf8(prefix.into()).unwrap());
        } else if !is_full {
            let mut next = constraint.fork();
            next.accept(token).unwrap();
            collect_texts(next, &[prefix, &[token as u8]].concat(), texts);
        }
    }
}

#[test]
fn a_random_grammar_allows_its_language_and_nothing_else() {
    let mut compared = 0;
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        // The last two rules are regular.
        let (bodies, meanings): (Vec<_>, Vec<_>) = [(3, 0), (3, 0), (2, 3), (2, 4)]
            .map(|(depth, first)| random_expr(&mut rng, depth, first))
            .into_iter()
            .unzip();
        let source = String::from_iter(RULES.iter().zip(bodies).map(|(name, body)| format!("{name} ::= {body}\n")));
        let mut languages = vec![Language::new(); RULES.len()];
        loop {
            let grown = Vec::from_iter(meanings.iter().map(|meaning| meaning(&languages)));
            if std::mem::replace(&mut languages, grown) == languages {
                break;
            }
        }
        // A rule that matches nothing leads into dead ends.
        if languages.iter().any(Language::is_empty) {
            continue;
        }
        let mut texts = Language::new();
        collect_texts(compile(&Grammar::Source(source.clone()), None, Thinking::Closed).unwrap(), &[], &mut texts);
        assert_eq!(texts, languages[0], "seed {seed}:\n{source}");
        compared += 1;
    }
    assert!(compared > 100, "{compared}");
}
