//! Lists that a template may change, as those written for llama.cpp do through a namespace.

use std::sync::{Arc, Mutex};

use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::python::failure;
use crate::lock;

#[derive(Debug, Default)]
struct List(Mutex<Vec<Value>>);

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, index: &Value) -> Option<Value> {
        lock(&self.0).get(index.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(lock(&self.0).len())
    }

    fn call_method(self: &Arc<Self>, _: &mut State, method: &str, arguments: &[Value]) -> Result<Value, Error> {
        let mut items = lock(&self.0);
        match method {
            "append" => {
                items.push(from_args::<(Value,)>(arguments)?.0);
                Ok(().into())
            }
            "pop" => {
                let index = from_args::<(Option<isize>,)>(arguments)?.0.unwrap_or(-1);
                let index = if index < 0 { items.len().checked_add_signed(index) } else { Some(index as usize) };
                let index =
                    index.filter(|&index| index < items.len()).ok_or_else(|| failure("pop index out of range"))?;
                Ok(items.remove(index))
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}

/// Makes each empty list that a namespace starts with one that can grow.
pub fn install(environment: &mut Environment) {
    let plain = environment.globals().find(|global| global.0 == "namespace").expect("it is built in").1;
    environment.add_function("namespace", move |state: &mut State, fields: Kwargs| {
        let field = |name: &str| {
            let value: Value = fields.get(name)?;
            let is_empty_list = value == Value::from(Vec::<Value>::new());
            Ok((name.to_owned(), if is_empty_list { Value::from_object(List::default()) } else { value }))
        };
        plain.call(state, &[fields.args().map(field).collect::<Result<Kwargs, Error>>()?.into()])
    });
}
