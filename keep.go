package sandbox

import (
	"fmt"
	"sync/atomic"
)

// An ephemeral sandbox that has a workspace, or that Keep was called on, holds a spare name.
// The spare name has no save and is not listed. It gives the sandbox a journal, so that its
// engine leaves the files behind. If the sandbox is closed, the spare name is released
// unused. At any other end it becomes the sandbox's name, and the files are saved under it.

// KeptLabel marks a name under which an ephemeral sandbox's files were kept: see [Sandbox.Keep].
// Its value is "true". Such a name is deleted after the snapshots' retention, unless it is resumed.
const KeptLabel = "sandbox.kept"

// KeepOptions say what [Sandbox.Keep] keeps, and when.
type KeepOptions struct {
	// Filesystem keeps every file, and not only the workspace and the other mounts.
	Filesystem bool
	// AtClose keeps the files even if the sandbox is closed.
	AtClose bool

	_ [0]func() // so that it can gain fields of any type
}

// keeping is an ephemeral sandbox's spare name, and what is to be saved under it.
type keeping struct {
	// spare and keepLevel change only under both box.mu and the turn.
	spare     *nameLock
	keepLevel Persistence
	// keepAtClose is [KeepOptions.AtClose]. Without it, Close sets spareIsUnwanted.
	keepAtClose, spareIsUnwanted atomic.Bool
}

func spareName(sandboxID string) string { return fmt.Sprintf("kept-%.10s", sandboxID) }
