//! The opcodes that name and call things.
//!
//! Older protocols spell bytes and sets as calls. Those few are recognised, so that a value reads
//! the same in every protocol. Any other call is only recorded.

use super::machine::Machine;
use super::tape::{Chain, Container, Data, Id, Making, Object, Span, Tape};
use crate::pickle::Error;
use crate::pickle::ops::module_and_name;

impl Tape {
    /// The bytes of a text node, which never lie in a buffer.
    pub(super) fn text<'a>(&'a self, input: &'a [u8], id: Id) -> Option<&'a [u8]> {
        match self.data(id) {
            Data::Str(span) | Data::Legacy(span) => match span {
                Span::Input(extent) => Some(&input[extent.start..extent.end]),
                Span::Scratch(extent) => Some(&self.scratch[extent.start..extent.end]),
                Span::Buffer(_) => None,
            },
            _ => None,
        }
    }

    /// A global's module and name, as Python 3 has them.
    pub(in crate::pickle) fn global<'a>(
        &'a self,
        input: &'a [u8],
        id: Id,
    ) -> Option<(&'a str, &'a str)> {
        let Data::Global(module, name) = self.data(id) else { return None };
        let [module, name] = [module, name].map(|id| str::from_utf8(self.text(input, id)?).ok());
        Some(match (module?, name?) {
            ("__builtin__", "unicode" | "basestring") => ("builtins", "str"),
            ("__builtin__", "long") => ("builtins", "int"),
            ("__builtin__", "xrange") => ("builtins", "range"),
            ("__builtin__" | "exceptions", name) => ("builtins", name),
            ("copy_reg", name) => ("copyreg", name),
            other => other,
        })
    }
}

/// No real name comes near this. It keeps a look at a name cheap, however often it is shared.
const MAX_GLOBAL_NAME: usize = 1024;

impl Machine<'_> {
    pub(super) fn global_from_lines(&mut self, lines: &[u8]) -> Result<Data, Error> {
        let [module, name] = module_and_name(lines);
        let (module, name) = (self.add_text(module)?, self.add_text(name)?);
        self.global(module, name)
    }

    pub(super) fn global(&mut self, module: Id, name: Id) -> Result<Data, Error> {
        let is_name = |id| {
            let text = self.tape.text(self.input, id);
            text.is_some_and(|text| text.len() <= MAX_GLOBAL_NAME && str::from_utf8(text).is_ok())
        };
        if !is_name(module) || !is_name(name) {
            return Err(self.misuse("needs a module and a name, as text of up to 1024 bytes"));
        }
        Ok(Data::Global(module, name))
    }

    /// An instance of one of Python 2's old-style classes, which is named by `lines` or else on the
    /// stack.
    pub(super) fn instance(&mut self, lines: Option<&[u8]>) -> Result<Data, Error> {
        let from = self.pop_mark()?;
        let class = if let Some(lines) = lines {
            self.global_from_lines(lines).and_then(|class| self.add(class))?
        } else if from < self.tape.stack.len() {
            self.tape.stack.remove(from)
        } else {
            return Err(self.misuse("has no class"));
        };
        // Python runs `__init__` only if there are arguments for it.
        let making = if from == self.tape.stack.len() { Making::New } else { Making::Call };
        let args = self.gather(Container::Tuple, from).and_then(|args| self.add(args))?;
        self.object(making, class, args, None)
    }

    pub(super) fn reduce(&mut self, class: Id, args: Id) -> Result<Data, Error> {
        match self.builtin(class, args)? {
            Some(data) => Ok(data),
            None => self.object(Making::Call, class, args, None),
        }
    }

    pub(super) fn object(
        &mut self,
        making: Making,
        class: Id,
        args: Id,
        kwargs: Option<Id>,
    ) -> Result<Data, Error> {
        let is = |id, wanted| matches!(self.tape.data(id), Data::Container(c, _) if c == wanted);
        if !is(args, Container::Tuple) || kwargs.is_some_and(|id| !is(id, Container::Dict)) {
            return Err(self.misuse("needs a tuple of arguments, and keywords as a dict"));
        }
        if !matches!(
            self.tape.data(class),
            Data::Global(..) | Data::Object(_) | Data::Persistent(_)
        ) {
            return Err(self.misuse("calls something that cannot be called"));
        }
        let (items, entries) = Default::default();
        self.tape.objects.push(Object { making, class, args, kwargs, items, entries, state: None });
        Ok(Data::Object(self.tape.objects.len() as u32 - 1))
    }

    pub(super) fn build(&mut self, state: Id) -> Result<(), Error> {
        let Data::Object(index) = self.tape.data(self.top()?) else {
            return Err(self.misuse("sets the state of something other than an object"));
        };
        match self.tape.objects[index as usize].state.replace(state) {
            Some(_) => Err(self.misuse("sets an object's state twice")),
            None => Ok(()),
        }
    }

    /// Is told of what `POP` has dropped. That may be the call of a state setter, whose effect counts.
    pub(super) fn discard(&mut self, popped: Id) -> Result<(), Error> {
        self.take_notes(popped);
        let Data::Object(index) = self.tape.nodes[popped as usize].data else { return Ok(()) };
        let Object { making, class, args, .. } = self.tape.objects[index as usize];
        if let (Making::Call, Some([owner, state])) = (making, self.tape.tuple(args))
            && self.top().is_ok_and(|top| top == self.tape.resolve(owner))
        {
            let (from, state) = (self.tape.stack.len(), self.refer_to(state));
            self.push(state)?;
            let args = self.gather(Container::Tuple, from).and_then(|args| self.add(args))?;
            let call = self.object(Making::SetState, class, args, None)?;
            return self.add(call).and_then(|call| self.build(call));
        }
        Ok(())
    }

    /// The value of a call, if it only spells bytes or a set.
    fn builtin(&mut self, class: Id, args: Id) -> Result<Option<Data>, Error> {
        let wrap: fn(Span) -> Data = match self.tape.global(self.input, class) {
            Some(("builtins", "set")) => return self.set(Container::Set, args),
            Some(("builtins", "frozenset")) => return self.set(Container::FrozenSet, args),
            Some(("builtins", "bytes") | ("_codecs", "encode")) => Data::Bytes,
            Some(("builtins", "bytearray")) => Data::ByteArray,
            _ => return Ok(None),
        };
        let span = if self.tape.tuple::<0>(args).is_some() {
            Some(self.convert(|_| Ok(()))?)
        } else if let Some([text, encoding]) = self.tape.tuple(args) {
            self.latin1(text, encoding)?
        } else {
            match self.tape.tuple(args).map(|[bytes]| self.tape.data(bytes)) {
                Some(Data::Bytes(span) | Data::Legacy(span)) => Some(span),
                _ => None,
            }
        };
        Ok(span.map(wrap))
    }

    fn latin1(&mut self, text: Id, encoding: Id) -> Result<Option<Span>, Error> {
        let (tape, input) = (&*self.tape, self.input);
        if !matches!(tape.text(input, encoding), Some(b"latin1" | b"latin-1")) {
            return Ok(None);
        }
        let Some(text) = tape.text(input, text) else { return Ok(None) };
        // A pickler converts each text once, so more than this is one text converted over and over.
        if tape.scratch.len() + text.len() > 8 * self.size {
            return Err(Error::too_large());
        }
        let bytes: Option<Vec<u8>> = str::from_utf8(text)
            .ok()
            .and_then(|text| text.chars().map(|letter| u8::try_from(letter).ok()).collect());
        let bytes = bytes.ok_or_else(|| self.misuse("encodes text that is not Latin-1"))?;
        let append = |out: &mut Vec<u8>| {
            out.extend(bytes);
            Ok(())
        };
        self.convert(append).map(Some)
    }

    fn set(&mut self, container: Container, args: Id) -> Result<Option<Data>, Error> {
        let chain = match self.tape.tuple(args).map(|[list]| self.tape.data(list)) {
            Some(Data::Container(Container::List | Container::Tuple, chain)) => chain,
            None if self.tape.tuple::<0>(args).is_some() => Chain::default(),
            _ => return Ok(None),
        };
        // As with text, a pickler makes one set from each list.
        if self.tape.nodes.len() + chain.len as usize > 4 * self.size {
            return Err(Error::too_large());
        }
        self.limits.take_steps(2 * chain.len as usize)?;
        let from = self.tape.stack.len();
        for item in self.tape.items(chain).collect::<Vec<_>>() {
            let item = self.refer_to(item);
            self.push(item)?;
        }
        self.gather(container, from).map(Some)
    }
}
