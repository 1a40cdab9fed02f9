package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

// A name's head says what its save lacks. The name's next sandbox shows that in [Info.Losses],
// and replaces it at its own first save.

// omissions holds the guest's paths that a save is to leave out, each with the cause.
type omissions map[string]error

// cover reports whether a path is one of them, or lies under one.
func (o omissions) cover(name string) bool {
	for ; len(o) > 0 && name != path.Dir(name); name = path.Dir(name) {
		if o[name] != nil {
			return true
		}
	}
	return false
}

// filter returns a writer for the guest's directory at dir that passes on all else.
func (o omissions) filter(dir string, w provider.TreeWriter) provider.TreeWriter {
	return tree.Rewrite(w, func(e *provider.Entry) bool {
		if len(o) == 0 {
			return true
		}
		if e.SameAs != "" && o.cover(path.Join(dir, e.SameAs)) {
			e.Omitted = errLinkToOmitted
		}
		return !o.cover(path.Join(dir, e.Path))
	})
}

var errLinkToOmitted = fmt.Errorf("%w: it is a hard link to a file that is left out", ErrLimit)

// maxNamedPaths bounds how many of the paths that were left out of one layer are named.
const maxNamedPaths = 100

// leftOut is what a save lacks of one layer.
type leftOut struct {
	named []omission
	// more counts the paths beyond those.
	more int
	// isRetrievable says that the engine's files hold some that no limit keeps from being read.
	isRetrievable bool
}

type omission struct {
	path  string
	cause error
}

func (l *leftOut) add(path string, cause error) {
	if len(l.named) < maxNamedPaths {
		l.named = append(l.named, omission{path, cause})
	} else {
		l.more++
	}
	isHopeless := errors.Is(cause, ErrSecret) || errors.Is(cause, ErrLimit) && !isTooLarge(cause)
	l.isRetrievable = l.isRetrievable || !isHopeless
}

// startLayer forgets what an earlier attempt left out of a layer, and notes what r.omit leaves out of it.
func (r *reading) startLayer(n int) *leftOut {
	left := new(leftOut)
	for _, name := range slices.Sorted(maps.Keys(r.omit)) {
		if r.box.layerOf(name) == n {
			left.add(name, r.omit[name])
		}
	}
	r.leftOut[n] = left
	return left
}

// keepSavedVersions gives the paths that were left out of a volume's tree what the volume's last
// save has there, which may be newer than its lower tree. If that fails, the tree stays as it is.
func (r *reading) keepSavedVersions(n int, current objects.Ref) objects.Ref {
	left := r.leftOut[n]
	if n == 0 || left == nil || len(left.named) == 0 || r.box.mounts[n-1].volume == nil {
		return current
	}
	m := r.box.mounts[n-1]
	head, _ := m.volume.Head() // without one, the load fails
	last, loadErr := r.Load(head.Snapshot)
	saved, savedErr := r.Top(last.Root)
	top, err := r.Top(current)
	if errors.Join(loadErr, savedErr, err) != nil {
		return current
	}
	for _, o := range left.named {
		name := strings.TrimPrefix(o.path, m.Path+"/")
		node, found, _ := r.Lookup(saved, name) // then it is not found
		if !found || errors.Is(o.cause, ErrSecret) {
			continue
		}
		if top, err = r.Replace(top, name, &node); err != nil {
			return current
		}
	}
	patched, err := r.Plant(top)
	if err != nil {
		return current
	}
	return patched
}

// layerOf returns the layer in which the guest sees a path.
func (b *box) layerOf(name string) int {
	for i, m := range slices.Backward(b.mounts) {
		if tree.Within(m.Path, name) {
			return i + 1
		}
	}
	return 0
}

// ownerOf returns the name or volume that a layer is saved to, which is nil if there is none.
func (b *box) ownerOf(layer int) *nameLock {
	if layer > 0 && b.mounts[layer-1].Volume != "" {
		return b.mounts[layer-1].volume
	}
	return b.name
}

func subjectOf(name *nameLock) string {
	if name == nil {
		return "the sandbox"
	}
	return fmt.Sprintf("%s %q", name.Kind, name.Name)
}

// omittedFrom names each path that the layers which were read for a name lack. The errors wrap the causes.
func (r *reading) omittedFrom(name *nameLock) (errs []error) {
	for _, n := range slices.Sorted(maps.Keys(r.leftOut)) {
		if r.box.ownerOf(n) != name {
			continue
		}
		for _, o := range r.leftOut[n].named {
			text := fmt.Sprintf("the save of %s left out %s: %v", subjectOf(name), quotePath(r.scanner.Mask(o.path)), o.cause)
			errs = append(errs, lossError{r.scanner.Mask(text), o.cause})
		}
		if more := r.leftOut[n].more; more > 0 {
			dir, _ := r.layer(n)
			errs = append(errs, fmt.Errorf("the save of %s left out %d more paths under %s", subjectOf(name), more, dir))
		}
	}
	return errs
}

// quotePath keeps both ends of a long path.
func quotePath(name string) string {
	const end = 100
	if len(name) > 2*end {
		name = name[:end] + "..." + name[len(name)-end:]
	}
	return fmt.Sprintf("%q", name)
}

// A lossError is one of the sentences of [Info.Losses], with its cause.
type lossError struct {
	text  string
	cause error
}

func (e lossError) Error() string { return e.text }
func (e lossError) Unwrap() error { return e.cause }

// lossesOf says what a save of the layers that were read for a name lacks.
func (r *reading) lossesOf(name *nameLock) (losses []string) {
	for _, err := range r.omittedFrom(name) {
		losses = append(losses, err.Error())
	}
	if r.box.hasRestarted {
		losses = append(losses, "the host restarted while "+subjectOf(name)+" was in use, so it may lack writes that were not synced")
	}
	return losses
}

// markSaved follows a save of a name, with the losses that its head was given.
func (r *reading) markSaved(name *nameLock, losses []string) {
	b := r.box
	if b.lastSaves == nil {
		b.lastSaves = map[*nameLock]lastSave{}
	}
	outdated := b.lastSaves[name].losses
	save := lastSave{losses: losses, omitted: r.omittedFrom(name), isFinal: b.isEnding()}
	for n, left := range r.leftOut {
		save.isRetrievable = save.isRetrievable || left.isRetrievable && b.ownerOf(n) == name
	}
	b.lastSaves[name] = save

	b.mu.Lock()
	defer b.mu.Unlock()
	b.info.Losses = slices.DeleteFunc(b.info.Losses, func(loss string) bool { return slices.Contains(outdated, loss) })
	b.addLossesLocked(losses)
}

// A lastSave is how a name's last save by this sandbox went.
type lastSave struct {
	losses []string
	// omitted and isRetrievable are as in leftOut.
	omitted       []error
	isRetrievable bool
	// isFinal says that the guest can have written nothing since.
	isFinal bool
}

// isEnding reports whether the guest will never run again.
func (b *box) isEnding() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.hasEnded || b.overdue != nil
}

// omitted names the paths that the sandbox's last saves left out, or returns nil.
func (b *box) omitted() error { return b.omittedFrom(b.names()) }

// omittedFromVolumes is like omitted, but for the volumes alone.
func (b *box) omittedFromVolumes() error {
	return b.omittedFrom(slices.DeleteFunc(b.names(), func(name *nameLock) bool { return name.Kind != catalog.Volume }))
}

func (b *box) omittedFrom(names []*nameLock) error {
	var errs []error
	for _, name := range names {
		errs = append(errs, b.lastSaves[name].omitted...)
	}
	if len(errs) == 0 {
		return nil
	}
	return fmt.Errorf("%w whole, but without some files: %w", ErrNotSaved, errors.Join(errs...))
}

func (b *box) addLossesLocked(losses []string) {
	for _, loss := range losses {
		if !slices.Contains(b.info.Losses, loss) {
			b.info.Losses = append(b.info.Losses, loss)
		}
	}
}

// inheritLosses shows the sandbox's user what the save that a name starts from lacks. name may be nil.
func (b *box) inheritLosses(name *nameLock) {
	if name == nil {
		return
	}
	head, _ := name.Head() // a new name has none
	b.mu.Lock()
	defer b.mu.Unlock()
	b.addLossesLocked(head.Losses)
}

func describeFallback(name *nameLock, saved time.Time, why string) string {
	why = printable.Line(strings.ReplaceAll(why, "\n", "; "))
	when := saved.UTC().Format(time.RFC3339)
	return fmt.Sprintf("%s went back to its save of %s, and lacks what was written later: %s", subjectOf(name), when, why)
}

// noteFallback tells a name's next user that its last save is older than what was last written to it.
// It returns the sentence, which is empty if the name has no save.
func (m *Manager) noteFallback(ctx context.Context, name *nameLock, why string) (loss string, _ error) {
	err := m.space.catalog.Do(ctx, func(t *catalog.Tx) error {
		head, err := name.Head()
		if errors.Is(err, ErrNotFound) {
			return nil
		}
		last, _ := t.Load(head.Snapshot) // its use will say what is wrong with it
		loss = describeFallback(name, last.Created, why)
		// What that save itself lacks is still so.
		losses := slices.DeleteFunc(head.Losses, func(old string) bool { return strings.HasPrefix(old, subjectOf(name)+" went back") })
		return t.SetLosses(ctx, name.Claim, append(losses, loss))
	})
	if err != nil {
		return "", fmt.Errorf("record that %s went back to an older save: %w", subjectOf(name), err)
	}
	return loss, nil
}
