package wire

import (
	"errors"
	"io/fs"
	"slices"
	"strings"
	"syscall"

	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

// causes are the errors that keep their identity across the wire. They travel
// by name because the host's numbers may not be Linux's. The first match wins.
var causes = []struct {
	name string
	err  error
}{
	{"command-not-found", provider.ErrCommandNotFound},
	{"not-executable", provider.ErrNotExecutable},
	{"unknown-user", provider.ErrUnknownUser},
	{"no-process", provider.ErrNoProcess},
	{"input-closed", provider.ErrInputClosed},
	{"limit", provider.ErrLimit},
	{"ENOENT", syscall.ENOENT},
	{"EEXIST", syscall.EEXIST},
	{"EACCES", syscall.EACCES},
	{"EPERM", syscall.EPERM},
	{"ENOSPC", syscall.ENOSPC},
	{"ENOTDIR", syscall.ENOTDIR},
	{"EISDIR", syscall.EISDIR},
	{"ENOTEMPTY", syscall.ENOTEMPTY},
	{"ELOOP", syscall.ELOOP},
	{"EROFS", syscall.EROFS},
	{"EXDEV", syscall.EXDEV},
	{"EINVAL", syscall.EINVAL},
	{"ENAMETOOLONG", syscall.ENAMETOOLONG},
	{"ECONNREFUSED", syscall.ECONNREFUSED},
	{"ECONNRESET", syscall.ECONNRESET},
	{"not-exist", fs.ErrNotExist},
	{"invalid", fs.ErrInvalid},
	{"unsupported", errors.ErrUnsupported},
}

// A failure is an error on the wire. Cause is a name in causes, or is empty.
type failure struct {
	Cause, Message string
	// Kinds names each of an extension's [Kinds] that the error matches.
	Kinds []string `cbor:",omitzero"`
}

// bareMessage returns the message of a failure that is one of causes, not wrapped. Version 1 of the protocol sends
// that without the prefix of package provider's errors.
func bareMessage(cause error) string { return strings.TrimPrefix(cause.Error(), "sandbox: ") }

// describeFailure turns err into its form on the wire.
func describeFailure(err error, kinds Kinds) failure {
	f := failure{Message: printable.Line(err.Error())}
	for name, kind := range kinds {
		if errors.Is(err, kind) {
			f.Kinds = append(f.Kinds, name)
		}
	}
	for _, cause := range causes {
		if errors.Is(err, cause.err) {
			f.Cause = cause.name
			if f.Message == cause.err.Error() {
				f.Message = bareMessage(cause.err)
			}
			break
		}
	}
	return f
}

// asError turns a failure from the peer into an error whose message is safe to print.
func (f failure) asError(kinds Kinds) error {
	remote := &remoteError{message: printable.Line(f.Message)}
	for _, cause := range causes {
		if cause.name != f.Cause {
			continue
		}
		if bareMessage(cause.err) == remote.message {
			return cause.err // not wrapped, since functions such as os.IsNotExist do not unwrap
		}
		remote.causes = append(remote.causes, cause.err)
	}
	for name, kind := range kinds {
		if slices.Contains(f.Kinds, name) {
			remote.causes = append(remote.causes, kind)
		}
	}
	return remote
}

// A remoteError has the peer's message, and matches the local errors that the peer named.
type remoteError struct {
	message string
	causes  []error
}

func (e *remoteError) Error() string   { return e.message }
func (e *remoteError) Unwrap() []error { return e.causes }
