package workspace

import (
	"errors"
	"fmt"
	"strings"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// Test for these with [errors.Is].
var (
	// ErrRefused is a file that may not leave the sandbox, by this package's checks or the gate's.
	ErrRefused = errors.New("workspace: refused")
	// ErrNeedsApproval is a file with [File.NeedsApproval] that is not in [Review.Approve].
	ErrNeedsApproval = errors.New("workspace: needs approval, since the file can run by itself on the host")
	// ErrConflict is a file that has changed on the host since it was captured.
	ErrConflict = errors.New("workspace: changed on the host")
	// ErrLimit is a checkout, or a set of changes, that is too large.
	ErrLimit = provider.ErrLimit
)

// refuse returns an error that matches ErrRefused and gives the reason.
func refuse(why string) error { return fmt.Errorf("%w: %s", ErrRefused, why) }

// refuseAtLimit returns an error that matches both ErrRefused and ErrLimit.
func refuseAtLimit(format string, args ...any) error {
	return fmt.Errorf("%w: %w: %s", ErrRefused, ErrLimit, fmt.Sprintf(format, args...))
}

var (
	errGitName        = refuse("the name can be taken for .git")
	errEscapingName   = refuse("the name can be taken for a way out of its directory")
	errLeftOut        = refuse("the path is left out of the workspace")
	errSpecial        = refuse("the entry is not a file or a link")
	errLinkedRules    = refuse("git does not let .gitmodules be a link")
	errCollision      = refuse("some filesystems cannot tell the path from another")
	errThroughLink    = refuse("the path passes through a link")
	errBlocked        = refuse("a file that stays behind is in the way")
	errLinkOut        = refuse("the change makes a link lead out of the checkout")
	errLinkToGit      = refuse("the change makes a link lead into .git")
	errLinkLeftOut    = refuse("the change makes a link lead to a path that is left out")
	errLinkChain      = refuse("the change makes a link lead through too many others")
	errLongPath       = refuseAtLimit("a path may have %d bytes and %d levels", maxPath, maxDepth)
	errLongName       = refuseAtLimit("a name may have %d bytes", tree.MaxName)
	errTooManyChanges = fmt.Errorf("%w: at most %d files may change", ErrLimit, maxChanges)
	errLargeFile      = refuseAtLimit("a changed file may have %d MiB", maxFileSize>>20)
)

// A FileError is what is wrong with one file.
type FileError struct {
	Path string
	Err  error
}

func (e *FileError) Error() string { return fmt.Sprintf("%.256q: %v", e.Path, e.Err) }
func (e *FileError) Unwrap() error { return e.Err }

// An Error lists every file that stopped a patch or an Apply. It matches each one's error.
type Error struct{ Files []*FileError }

// Error gives a line to each of the first hundred files.
func (e *Error) Error() string {
	const shown = 100
	var lines []string
	for _, f := range e.Files[:min(shown, len(e.Files))] {
		lines = append(lines, f.Error())
	}
	if len(e.Files) > shown {
		lines = append(lines, fmt.Sprintf("and %d more files", len(e.Files)-shown))
	}
	return strings.Join(lines, "\n")
}

func (e *Error) Unwrap() []error {
	errs := make([]error, len(e.Files))
	for i, f := range e.Files {
		errs[i] = f
	}
	return errs
}

// add lists a file, unless err is nil.
func (e *Error) add(path string, err error) {
	if err != nil {
		e.Files = append(e.Files, &FileError{path, err})
	}
}

// orNil returns e if it lists any file, and otherwise nil.
func (e *Error) orNil() error {
	if len(e.Files) == 0 {
		return nil
	}
	return e
}
