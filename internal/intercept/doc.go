// Package intercept gives owners and a disk limit to the overlays of a gVisor sandbox whose host is not root.
//
// Such a host has one user id, and cannot mount a disk of a fixed size. So the supervisor starts runsc under a seccomp
// filter that hands some file system calls to a [Server]. The server keeps owners as package ownermark describes, and
// fails a call with ENOSPC if it would take the files past the limit. Most calls it only looks at, and lets go on.
//
// The caller is gVisor's kernel, the sentry, which decides what each of the guest's users may do. The server does not
// trust it: it acts only on descriptors that the sentry holds, follows no name that the sentry gives out of such a
// directory, and does nothing that the sentry could not do to the same files. A sentry that a guest has taken over can
// change a call's arguments after the server has read them. That lets it forge owners, which are its to decide anyway,
// and write more than it was charged for, which [Server.Watch] notices.
package intercept
