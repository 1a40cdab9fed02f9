// Package intercept answers some of a runtime's system calls in the supervisor. A [Guard] keeps privileged files out of
// writable binds. A [Server] gives owners and a disk limit to the overlays of a gVisor sandbox whose host is not root.
//
// Such a host has one user id, and cannot mount a disk of a fixed size. So the supervisor starts runsc under a seccomp
// filter that hands some file system calls to a [Server]. The server keeps owners as owner marks, and
// fails a call with ENOSPC if it would take the files past the limit. It also keeps hard links together and renames
// lower directories, which only root's overlays do by themselves. Most calls it only looks at, and lets go on.
// A root host that has no loop devices uses it for the limit alone.
//
// The caller is gVisor's kernel, the sentry, which decides what each of the guest's users may do. The server does not
// trust it: it acts only on descriptors that the sentry holds, follows no name that the sentry gives out of such a
// directory, and does nothing that the sentry could not do to the same files. A sentry that a guest has taken over can
// change a call's arguments after the server has read them. That lets it forge owners, which are its to decide anyway,
// and write more than it was charged for. [Server.Watch] notices that, unless the file has neither a name nor a
// descriptor: the limit holds against a guest, and not against such a sentry.
package intercept
