//! The opcodes, named as in Python's `pickletools`.

#![allow(missing_docs)]

macro_rules! opcodes {
    ($($name:ident = $code:literal,)+) => {
        $(pub const $name: u8 = $code;)+

        pub(super) fn name(code: u8) -> Option<&'static str> {
            match code {
                $($name => Some(stringify!($name)),)+
                _ => None,
            }
        }
    };
}

opcodes! {
    PROTO = 0x80, FRAME = 0x95, STOP = b'.', MARK = b'(', POP = b'0', POP_MARK = b'1', DUP = b'2',
    MEMOIZE = 0x94, PUT = b'p', BINPUT = b'q', LONG_BINPUT = b'r',
    GET = b'g', BINGET = b'h', LONG_BINGET = b'j',
    NONE = b'N', NEWTRUE = 0x88, NEWFALSE = 0x89, FLOAT = b'F', BINFLOAT = b'G',
    INT = b'I', BININT = b'J', BININT1 = b'K', BININT2 = b'M',
    LONG = b'L', LONG1 = 0x8a, LONG4 = 0x8b,
    STRING = b'S', SHORT_BINSTRING = b'U', BINSTRING = b'T',
    UNICODE = b'V', SHORT_BINUNICODE = 0x8c, BINUNICODE = b'X', BINUNICODE8 = 0x8d,
    SHORT_BINBYTES = b'C', BINBYTES = b'B', BINBYTES8 = 0x8e, BYTEARRAY8 = 0x96,
    NEXT_BUFFER = 0x97, READONLY_BUFFER = 0x98,
    EMPTY_LIST = b']', LIST = b'l', APPEND = b'a', APPENDS = b'e',
    EMPTY_DICT = b'}', DICT = b'd', SETITEM = b's', SETITEMS = b'u',
    EMPTY_TUPLE = b')', TUPLE = b't', TUPLE1 = 0x85, TUPLE2 = 0x86, TUPLE3 = 0x87,
    EMPTY_SET = 0x8f, ADDITEMS = 0x90, FROZENSET = 0x91,
    GLOBAL = b'c', STACK_GLOBAL = 0x93, EXT1 = 0x82, EXT2 = 0x83, EXT4 = 0x84,
    REDUCE = b'R', BUILD = b'b', INST = b'i', OBJ = b'o', NEWOBJ = 0x81, NEWOBJ_EX = 0x92,
    PERSID = b'P', BINPERSID = b'Q',
}
