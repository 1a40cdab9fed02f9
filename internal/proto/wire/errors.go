package wire

import (
	"errors"
	"io/fs"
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
type failure struct{ Cause, Message string }

// bareMessage returns the message of a failure that is one of causes, not wrapped. Version 1 of the protocol sends
// that without the prefix of package provider's errors.
func bareMessage(cause error) string { return strings.TrimPrefix(cause.Error(), "sandbox: ") }

// describeFailure turns err into its form on the wire.
func describeFailure(err error) failure {
	f := failure{Message: printable.Line(err.Error())}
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
func (f failure) asError() error {
	remote := &remoteError{message: printable.Line(f.Message)}
	for _, cause := range causes {
		if cause.name == f.Cause {
			remote.cause = cause.err
		}
	}
	if remote.cause != nil && bareMessage(remote.cause) == remote.message {
		return remote.cause // not wrapped, since functions such as os.IsNotExist do not unwrap
	}
	return remote
}

// A remoteError has the peer's message, and matches the local error that the peer named as its cause.
type remoteError struct {
	message string
	cause   error
}

func (e *remoteError) Error() string { return e.message }
func (e *remoteError) Unwrap() error { return e.cause }
