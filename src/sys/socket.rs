//! Packets with descriptors in them, on a Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, Shutdown, SockFlag, SockType,
    UnixCredentials, recv, recvmsg, sendmsg, setsockopt, shutdown, socketpair, sockopt,
};
use nix::unistd::{getegid, geteuid};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};

use super::uninterrupted;

/// The most descriptors that Linux passes in one packet.
pub const MAX_DESCRIPTORS: usize = 253;

/// Two connected `SOCK_SEQPACKET` sockets.
pub(crate) fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?)
}

/// Lets as many packets wait in `socket` as the system allows.
pub(crate) fn widen(socket: &impl AsFd) {
    // The kernel caps the request, and the default size is a fair fallback.
    let _ = setsockopt(socket, sockopt::SndBuf, &(16 << 20));
}

/// Makes the socket readable for good, in every process that has it. It can still send.
pub(crate) fn stop_reading(socket: &impl AsFd) -> io::Result<()> {
    Ok(shutdown(socket.as_fd().as_raw_fd(), Shutdown::Read)?)
}

/// Refuses further callers, and makes `accept` fail with `EINVAL`. gVisor cannot do this.
pub(crate) fn stop_listening(listener: &impl AsFd) -> io::Result<()> {
    Ok(shutdown(listener.as_fd().as_raw_fd(), Shutdown::Both)?)
}

/// Sends one packet, without waiting and without `SIGPIPE`.
pub(crate) fn send(socket: &impl AsFd, bytes: &[u8], fds: &[impl AsFd]) -> io::Result<()> {
    let fds: Vec<RawFd> = fds.iter().map(|fd| fd.as_fd().as_raw_fd()).collect();
    let rights = [ControlMessage::ScmRights(&fds)];
    let control = if fds.is_empty() { &[][..] } else { &rights };
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    let socket = socket.as_fd().as_raw_fd();
    uninterrupted(|| sendmsg::<()>(socket, &[IoSlice::new(bytes)], control, flags, None))?;
    Ok(())
}

/// Sends `bytes` with this process's effective user, which the kernel checks.
pub(crate) fn send_signed(socket: &impl AsFd, bytes: &[u8]) -> io::Result<()> {
    let (pid, uid, gid) = (std::process::id() as i32, geteuid().as_raw(), getegid().as_raw());
    let ours = UnixCredentials::from(libc::ucred { pid, uid, gid });
    let (parts, control) = ([IoSlice::new(bytes)], [ControlMessage::ScmCredentials(&ours)]);
    let socket = socket.as_fd().as_raw_fd();
    uninterrupted(|| sendmsg::<()>(socket, &parts, &control, MsgFlags::MSG_NOSIGNAL, None))?;
    Ok(())
}

/// Fills `bytes` with what [`send_signed`] has sent, and gives its user if the kernel says.
pub(crate) fn receive_signed(socket: &impl AsFd, bytes: &mut [u8]) -> io::Result<Option<u32>> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), bytes.len());
    let (mut parts, mut room) = ([IoSliceMut::new(bytes)], nix::cmsg_space!(UnixCredentials));
    setsockopt(socket, sockopt::PassCred, &true)?;
    let packet = recvmsg::<()>(fd, &mut parts, Some(&mut room), MsgFlags::MSG_DONTWAIT)?;
    setsockopt(socket, sockopt::PassCred, &false)?;
    if packet.bytes != len {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(packet.cmsgs()?.find_map(|message| match message {
        ControlMessageOwned::ScmCredentials(theirs) if theirs.pid() != 0 => Some(theirs.uid()),
        _ => None,
    }))
}

/// Fills `bytes` from the first packet, and leaves it there. Returns false if there is none.
pub(crate) fn peek(socket: &impl AsFd, bytes: &mut [u8]) -> bool {
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_PEEK;
    past_reset(|| recv(socket.as_fd().as_raw_fd(), bytes, flags)) == Ok(bytes.len())
}

/// Throws the first packet away, descriptors and all. Returns false if there is none.
pub(crate) fn discard(socket: &impl AsFd) -> bool {
    past_reset(|| recv(socket.as_fd().as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT)) == Ok(1)
}

/// Like [`peek`], but also gives duplicates of the packet's descriptors.
pub(crate) fn peek_descriptors(socket: &impl AsFd, bytes: &mut [u8]) -> io::Result<Vec<OwnedFd>> {
    // nix's `recvmsg` hides the descriptors of a truncated packet, which would leak them.
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::DONTWAIT | RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
    let packet = past_reset(|| {
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)
            .map_err(|error| Errno::from_raw(error.raw_os_error()))
    })?;

    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    if packet.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::EMFILE.into());
    }
    if packet.bytes != bytes.len() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(fds)
}

/// A peer that closes with packets unread makes one receive fail, ahead of what it had sent.
fn past_reset<T>(mut receive: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    match uninterrupted(&mut receive) {
        Err(Errno::ECONNRESET) => uninterrupted(receive),
        outcome => outcome,
    }
}
