//! The opcodes, named as in Python's `pickletools`, and what follows each.

/// The shape of an opcode's argument.
#[derive(Clone, Copy)]
pub(super) enum Argument {
    /// This many bytes.
    Fixed(u8),
    /// This many lines.
    Lines(u8),
    /// A little-endian length of this many bytes, then as many bytes as it says.
    Counted(u8),
}

macro_rules! opcodes {
    ($($shape:ident($size:literal): $($name:ident = $code:literal),+;)+) => {
        $($(pub(super) const $name: u8 = $code;)+)+

        pub(super) fn argument(code: u8) -> Option<Argument> {
            match code {
                $($($name)|+ => Some(Argument::$shape($size)),)+
                _ => None,
            }
        }

        pub(super) fn name(code: u8) -> Option<&'static str> {
            match code {
                $($($name => Some(stringify!($name)),)+)+
                _ => None,
            }
        }
    };
}

opcodes! {
    Fixed(0): MARK = b'(', STOP = b'.', POP = b'0', POP_MARK = b'1', DUP = b'2', MEMOIZE = 0x94,
        NONE = b'N', NEWTRUE = 0x88, NEWFALSE = 0x89,
        EMPTY_LIST = b']', LIST = b'l', APPEND = b'a', APPENDS = b'e',
        EMPTY_DICT = b'}', DICT = b'd', SETITEM = b's', SETITEMS = b'u',
        EMPTY_TUPLE = b')', TUPLE = b't', TUPLE1 = 0x85, TUPLE2 = 0x86, TUPLE3 = 0x87,
        EMPTY_SET = 0x8f, ADDITEMS = 0x90, FROZENSET = 0x91,
        STACK_GLOBAL = 0x93, REDUCE = b'R', BUILD = b'b', OBJ = b'o', NEWOBJ = 0x81,
        NEWOBJ_EX = 0x92, BINPERSID = b'Q', NEXT_BUFFER = 0x97, READONLY_BUFFER = 0x98;
    Fixed(1): PROTO = 0x80, BININT1 = b'K', BINGET = b'h', BINPUT = b'q', EXT1 = 0x82;
    Fixed(2): BININT2 = b'M', EXT2 = 0x83;
    Fixed(4): BININT = b'J', LONG_BINGET = b'j', LONG_BINPUT = b'r', EXT4 = 0x84;
    Fixed(8): BINFLOAT = b'G', FRAME = 0x95;
    Lines(1): INT = b'I', LONG = b'L', FLOAT = b'F', STRING = b'S', UNICODE = b'V',
        GET = b'g', PUT = b'p', PERSID = b'P';
    Lines(2): GLOBAL = b'c', INST = b'i';
    Counted(1): LONG1 = 0x8a, SHORT_BINSTRING = b'U', SHORT_BINBYTES = b'C',
        SHORT_BINUNICODE = 0x8c;
    Counted(4): LONG4 = 0x8b, BINSTRING = b'T', BINBYTES = b'B', BINUNICODE = b'X';
    Counted(8): BINBYTES8 = 0x8e, BINUNICODE8 = 0x8d, BYTEARRAY8 = 0x96;
}
