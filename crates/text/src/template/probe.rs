//! Learns what a template accepts, by rendering small conversations and looking for their texts in the result.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::adapt::Adaptation::{self, *};
use super::message::ContentForm;
use super::{Compiled, ContentFormat, Conversation};
use crate::format::{OutputFormat, ReasoningFormat, ToolFormat};

/// How to use one template.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Profile {
    pub format: OutputFormat,
    /// Whether the tool format read back calls that the template itself wrote.
    pub is_confirmed: bool,
    /// The format that does read them back, if the one that was named does not.
    pub better_parser: Option<String>,
    pub(super) adaptations: BTreeSet<Adaptation>,
    /// By role, where the form that the template's source suggests loses or mangles text.
    pub(super) content_forms: BTreeMap<String, ContentForm>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Parser<Format> {
    #[default]
    FromTemplate,
    Named(Format),
    Off,
}

/// What is known of a model besides its template.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Hints {
    pub variables: Map<String, Value>,
    pub tool_parser: Parser<ToolFormat>,
    pub reasoning_parser: Parser<ReasoningFormat>,
    /// From its `response_template`.
    pub own_format: OutputFormat,
    /// The openings of calls that are tokens of its vocabulary.
    pub call_tokens: Vec<String>,
}

pub(super) struct Prober<'a> {
    pub template: &'a Compiled,
    pub hints: &'a Hints,
    pub profile: Profile,
}

/// A text that no template has, and that none escapes.
pub(super) fn mark(number: usize) -> String {
    format!("Probe{number}Text")
}

pub(super) const TOOL_NAME: &str = "probe_tool";
const CALL_ID: &str = "call_of_another_server_";

pub(super) fn tool() -> Value {
    let text = json!({"type": "string", "description": "Some text."});
    let count = json!({"type": "integer", "description": "A count."});
    let parameters = json!({"type": "object", "properties": {"text": text, "count": count}, "required": ["text"]});
    json!({"type": "function", "function": {"name": TOOL_NAME, "description": "Does it.", "parameters": parameters}})
}

pub(super) fn arguments(number: usize) -> Value {
    json!({"count": number, "text": mark(number)})
}

/// A conversation, and how many marks it has. They are numbered in its order.
///
/// `script` has a word for each message: `s`, `d`, `u`, `a`, `t` and `x` are the roles system, developer, user,
/// assistant, tool and an unknown one, and capitals give the content in two parts. `c` is a call, to which more letters
/// add a call `c`, text `a` or unmarked reasoning `r`.
pub(super) fn conversation(script: &str) -> (Vec<Map<String, Value>>, usize) {
    let mut count = 0;
    let mut unanswered = std::collections::VecDeque::new();
    let mut next = || {
        count += 1;
        count
    };
    let mut messages = Vec::new();
    for word in script.split(' ') {
        let roles = [("s", "system"), ("d", "developer"), ("u", "user"), ("t", "tool"), ("x", "narrator")];
        let role = roles.into_iter().find(|role| word.eq_ignore_ascii_case(role.0)).map_or("assistant", |role| role.1);
        let mut message = json!({"role": role});
        if word.chars().all(|letter| letter.is_ascii_uppercase()) {
            message["content"] =
                json!([{"type": "text", "text": mark(next())}, {"type": "text", "text": mark(next())}]);
        } else if role != "assistant" || word.contains('a') {
            message["content"] = mark(next()).into();
        }
        if word.contains('r') {
            message["reasoning"] = "Hm.".into();
        }
        if role == "tool" {
            message["tool_call_id"] = unanswered.pop_front().into();
        }
        let call = |_| {
            let number = next();
            unanswered.push_back(format!("{CALL_ID}{number}"));
            let function = json!({"name": TOOL_NAME, "arguments": arguments(number)});
            json!({"id": unanswered.back(), "type": "function", "function": function})
        };
        message["tool_calls"] = word.matches(['c', 'C']).map(call).collect();
        messages.extend(message.as_object().cloned());
    }
    (messages, count)
}

impl Profile {
    /// With the parsers that were named, and no adaptations.
    pub fn unprobed(hints: &Hints) -> Self {
        let tools = if let Parser::Named(format) = &hints.tool_parser { Some(format.clone()) } else { None };
        let reasoning = if let Parser::Named(format) = &hints.reasoning_parser { Some(format.clone()) } else { None };
        Self { format: OutputFormat { tools, reasoning }, ..Self::default() }
    }
}

impl Compiled {
    pub(super) fn probe(&self, hints: &Hints) -> Profile {
        let mut profile = Profile::unprobed(hints);
        if let Parser::FromTemplate = hints.reasoning_parser {
            profile.format.reasoning =
                hints.own_format.reasoning.clone().or_else(|| ReasoningFormat::detect(&self.source));
        }
        let mut prober = Prober { template: self, hints, profile };
        if self.reads.contains("functions") && !self.reads.contains("tools") {
            prober.profile.adaptations.insert(FunctionsVariable);
        }
        prober.learn_content("user", "u", "U");
        // Some templates are not for chats, and show one message or none by design.
        if prober.shows("u") {
            prober.learn_content("assistant", "u a u", "u A u");
        }
        if prober.shows("u") && prober.shows("u a u") {
            prober.learn_roles();
            prober.learn_calls();
        }
        prober.profile
    }
}

impl Prober<'_> {
    pub fn render(&self, script: &str, tools: Option<Value>) -> Option<String> {
        let conversation = Conversation {
            messages: conversation(script).0,
            tools: tools.map(|tool| vec![tool]),
            add_generation_prompt: true,
            variables: self.hints.variables.clone(),
            ..Conversation::default()
        };
        self.template.render(conversation, &self.profile).ok()
    }

    /// Whether the prompt has each text, as text, and where the prefix cache wants it.
    fn shows(&self, script: &str) -> bool {
        let shape = script.to_lowercase();
        let Some(prompt) = self.render(script, shape.contains('c').then(tool)) else { return false };
        let places: Option<Vec<_>> = (1..=conversation(script).1).map(|number| prompt.find(&mark(number))).collect();
        let is_dump = |quote| prompt.contains(&format!("{quote}text{quote}, {quote}text{quote}: {quote}Probe"));
        let is_mangled = is_dump('"') || is_dump('\'') || prompt.contains("{'count'");
        // A call's text may follow the call, and calls their first result.
        let is_free = ["cc", "ac", "c c", "c a"].iter().any(|calls| shape.contains(calls));
        let is_in_order = |places: Vec<_>| places.is_sorted() || is_free && places.last() == places.iter().max();
        places.is_some_and(is_in_order) && !is_mangled
    }

    /// Takes the first of the `remedies` with which the template does well, unless it does already. Tells whether it
    /// does now.
    fn learn(&mut self, does_well: impl Fn(&Self) -> bool, remedies: &[&[Adaptation]]) -> bool {
        let before = self.profile.adaptations.clone();
        let works = |remedy: &&[Adaptation]| {
            self.profile.adaptations = before.iter().chain(*remedy).copied().collect();
            does_well(self)
        };
        let found = [&[][..]].iter().chain(remedies).any(works);
        if !found {
            self.profile.adaptations = before;
        }
        found
    }

    fn learn_to_show(&mut self, script: &str, remedies: &[&[Adaptation]]) -> bool {
        self.learn(|prober| prober.shows(script), remedies)
    }

    /// Whether the template closes the assistant's turn after one message, and opens none for a second.
    fn strands_second_answer(&self) -> bool {
        let prompt = self.render("u a a u", None).unwrap_or_default();
        let between = |first| Some(prompt.split_once(&mark(first))?.1.split_once(&mark(first + 1))?.0.trim());
        let gaps = between(2).zip(between(3));
        gaps.is_some_and(|(to_second, to_user)| {
            !to_second.is_empty() && to_second != to_user && to_user.starts_with(to_second)
        })
    }

    /// The scripts have a message of that role as a string, and as parts.
    fn learn_content(&mut self, role: &str, string: &str, parts: &str) {
        if self.template.format != ContentFormat::Auto || self.shows(parts) && self.shows(string) {
            return;
        }
        for form in [ContentForm::String, ContentForm::OnePart] {
            self.profile.content_forms.insert(role.into(), form);
            if self.shows(parts) {
                return;
            }
        }
        self.profile.content_forms.remove(role);
    }

    fn learn_roles(&mut self) {
        self.learn_content("system", "s u", "S u");
        self.learn_to_show("s u", &[&[MergeSystem, SystemInUser]]);
        self.learn_to_show("s s u", &[&[MergeSystem]]);
        self.learn_to_show("u u", &[&[MergeUsers]]);
        self.learn(|prober| prober.shows("u a a u") && !prober.strands_second_answer(), &[&[MergeAssistants]]);
        self.learn_to_show("u r u", &[&[DropEmptyAnswers]]);
        self.learn_to_show("s a u", &[&[UserFirst]]);
        self.learn(|prober| prober.shows("u a s u") && prober.shows("u s"), &[&[InlineSystem]]);
        // A template may print any role, though its model knows only those that it names.
        let is_distinct = self.template.names("developer") && self.render("d u", None) != self.render("s u", None);
        if !(is_distinct && self.shows("D u") && self.shows("s D u a d u")) {
            self.profile.adaptations.insert(DeveloperAsSystem);
        }
        if self.render("u a x u", None).is_some() && !self.shows("u a x u") {
            self.profile.adaptations.insert(RefuseOtherRoles);
        }
    }

    fn learn_calls(&mut self) {
        const TURN: &str = "u c t a u";
        let native: [&[_]; 5] =
            [&[ShortIds], &[ResultNames], &[StringArguments], &[NullContent], &[NullContent, StringArguments]];
        self.learn_content("tool", TURN, "u c T a u");
        self.learn_to_show(
            TURN,
            &[&native[..], &[&[CallsAsText], &[ResultsAsUser], &[CallsAsText, ResultsAsUser]]].concat(),
        );
        self.learn_content("tool", TURN, "u c T a u");
        self.learn_to_show("u cc t t a u", &[&[SplitCalls]]);
        let mut unmerged = Prober { profile: self.profile.clone(), ..*self };
        unmerged.profile.adaptations.remove(&MergeAssistants);
        let elsewhere: &[&[_]] =
            if unmerged.strands_second_answer() { &[&[TextInResult]] } else { &[&[TextBeforeCalls], &[TextInResult]] };
        let shows_text = |prober: &Self| prober.shows("u ac t") && prober.render("u ac t a u", Some(tool())).is_some();
        if self.shows("u ac t") && !self.shows("u rac t") {
            self.learn_to_show("u rac t", &[&[TextInReasoning]]);
            self.learn(
                |prober| prober.render("u ac t a u", None).is_some_and(|prompt| prompt.contains(&mark(2))),
                &[&[AnsweredTextBeforeCalls]],
            );
        }
        self.learn(shows_text, elsewhere);
        self.learn_content("assistant", "u ac t", "u AC t");
        self.learn_to_show("u c t u", &[&[UserInResult]]);
        self.learn(|prober| prober.shows("u c a t") && prober.shows("u c c t t"), &[&[JoinCalls]]);
        self.learn_to_show("u c u", &[&[AnswerOpenCalls, JoinCalls]]);
        self.learn_to_show("u a t", &[&[StrayResultsAsUser]]);
        self.learn_to_show("s u c t", &[&[MergeSystem, SystemInUserWithTools]]);
        self.learn_to_show("s c t", &[&[UserFirstWithTools]]);
        if !self.profile.needs(InlineSystem) {
            self.learn_to_show("u c t s", &[&[InlineSystem]]);
        }
        self.detect_tool_format();

        let lists = |prober: &Self, tool: Value| {
            prober.render("u", Some(tool)).is_some_and(|prompt| prompt.contains(TOOL_NAME))
        };
        if self.profile.is_confirmed {
            self.learn(|prober| lists(prober, tool()), &[&[DescribeTools]]);
        }
        let bare = |function| json!({"type": "function", "function": function});
        let plain =
            json!({"name": TOOL_NAME, "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}});
        self.learn(
            |prober| lists(prober, bare(json!({"name": TOOL_NAME}))) && lists(prober, bare(plain.clone())),
            &[&[CompleteTools]],
        );
        let nulls = json!({"name": TOOL_NAME, "description": null, "parameters": null});
        self.learn(|prober| lists(prober, bare(nulls.clone())), &[&[DropNullFields]]);
        let mut unusual = tool();
        unusual["function"]["parameters"]["properties"] =
            json!({"text": {"type": ["string", "null"]}, "count": {"type": "integer", "enum": [1, 2], "default": 1}});
        self.learn(|prober| lists(prober, unusual.clone()), &[&[SimpleParameters]]);
    }
}
