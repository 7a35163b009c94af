//! The fuzz target for the ranks' messages.

use tokenmill_backend::ChunkStates;

use crate::protocol::{AdapterModule, Chunk, Command, Query, decode, encode, receive, send};

pub fn seeds() -> Vec<Vec<u8>> {
    let states = ChunkStates { initial: vec![4], outputs: vec![(9, vec![5])] };
    let images = Default::default();
    let chunks =
        vec![Chunk { tokens: vec![1, 300], position: 7, tables: vec![vec![2, 3]], states, images, adapter: Some(1) }];
    let modules = vec![AdapterModule { name: "lm_head".into(), rank: 1, a: vec![0.5], b: vec![2.0], scale: 1.0 }];
    let commands = [
        Command::Submit { decoder: 2, chunks, records_experts: true },
        Command::Query(Query::ExtendAdapter { id: 1, modules }),
    ];
    commands.iter().map(encode).collect()
}

/// A command that can be read at all comes through a socket unchanged.
pub fn message(input: &[u8]) -> bool {
    let Ok(command) = postcard::from_bytes::<Command>(input) else { return false };
    let sent = encode(&command);
    let mut socket = Vec::new();
    let mut received = Vec::new();
    send(&mut socket, &<[_; 2]>::from(sent.split_at(sent.len() / 2))).unwrap();
    receive(&socket[..], &mut received).unwrap();
    assert_eq!(encode(&decode::<Command>(&received)), sent);
    true
}
