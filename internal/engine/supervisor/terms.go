//go:build linux

package supervisor

import (
	"encoding/json"
	"os"
	"path/filepath"
	"time"

	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// A supervisor that has terms stays when its owner goes, and waits for an adopter. It holds a copy of the owner's end
// of each connection to the guest, so that the guest sees none of them end. A later release adopts what this one has
// left, so these files and the adoption's messages keep their meaning.

// These are names in a plan's Work.
const (
	// termsFile holds the [Terms]. It exists for as long as the sandbox is to outlive its owner.
	termsFile = "terms.json"
	// unownedFile holds a [provider.Unowned], from when the owner goes until an adopter comes.
	unownedFile = "unowned.json"
	// adoptionSocket is where the supervisor waits for an adopter.
	adoptionSocket = "adopt.sock"
)

// These are the names of the files that pass from owner to owner.
const (
	// keptInput and keptOutput lead to the standard input and output of the agent, or of a jail's command.
	keptInput  = "input"
	keptOutput = "output"
	keptLog    = "log"
	// keptTrace is a connection on which the runtime reports, and which must be read.
	keptTrace = "trace"
	// keptLimiter is made anew for each owner.
	keptLimiter = "limiter"
)

// Terms say how long a supervisor stays with no owner, and what it must do meanwhile in the owner's place.
type Terms struct {
	provider.Terms
	// AgentSocket, if set, is the vsock socket of a monitor, through which the agent is reached. Otherwise the stream
	// leads to the agent.
	AgentSocket string `json:"agentSocket,omitzero"`
	// KillThreshold, if set, is the use of Group's memory at which the agent is to kill a process.
	KillThreshold int64         `json:"killThreshold,omitzero"`
	Group         *cgroup.Group `json:"group,omitzero"`
}

// WriteRecord stores value as JSON, in the file of that name in a work directory. It need not survive a power cut.
func WriteRecord(workDir, name string, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return hostfs.WriteFile(filepath.Join(workDir, name), text)
}

// ReadRecord decodes what [WriteRecord] has stored.
func ReadRecord(workDir, name string, value any) error {
	text, err := os.ReadFile(filepath.Join(workDir, name))
	if err != nil {
		return err
	}
	return json.Unmarshal(text, value)
}

// withdrawTerms has the supervisor in workDir end with its owner.
func withdrawTerms(workDir string) { os.Remove(filepath.Join(workDir, termsFile)) }

// Unowned does the work of [provider.Adopter.Unowned] for the supervisor in workDir.
func Unowned(workDir string) (unowned provider.Unowned) {
	var terms Terms
	hasTerms := ReadRecord(workDir, termsFile, &terms) == nil
	if ReadRecord(workDir, unownedFile, &unowned) != nil && hasTerms { // the supervisor has yet to notice
		unowned.Since = time.Now()
		unowned.Until = terms.End(unowned.Since)
	}
	unowned.IsRunning = hasTerms && isRunning(workDir)
	if !unowned.IsRunning && unowned.Until.After(time.Now()) { // the guest ended early, at a time that nobody saw
		unowned.Until = time.Now()
	}
	return unowned
}
