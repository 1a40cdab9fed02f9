package wire

import (
	"errors"
	"io/fs"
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

type failure struct{ Cause, Message string }

func describeFailure(err error) failure {
	f := failure{Message: printable.Line(err.Error())}
	for _, cause := range causes {
		if errors.Is(err, cause.err) {
			f.Cause = cause.name
			break
		}
	}
	return f
}

func (f failure) asError() error {
	remote := &remoteError{message: printable.Line(f.Message)}
	for _, cause := range causes {
		if cause.name == f.Cause {
			remote.cause = cause.err
		}
	}
	if remote.cause != nil && remote.cause.Error() == remote.message {
		return remote.cause // bare, for the likes of os.IsNotExist
	}
	return remote
}

type remoteError struct {
	message string
	cause   error
}

func (e *remoteError) Error() string { return e.message }
func (e *remoteError) Unwrap() error { return e.cause }
