package persist

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// A name's head says what its save lacks. The name's next sandbox shows
// that in its description, and replaces it at its own first save.

// A lastSave is how a name's last save by this sandbox went.
type lastSave struct {
	losses []string
	// omitted has an error for each path that was left out, and isRetrievable is as in leftOut.
	omitted       []error
	isRetrievable bool
	// isFinal says that the guest can have written nothing since.
	isFinal bool
}

// A lossError is a loss, with its cause.
type lossError struct {
	text  string
	cause error
}

func (e lossError) Error() string { return e.text }
func (e lossError) Unwrap() error { return e.cause }

// omittedFrom returns an error for each path that the layers which were read for a name lack.
func (r *saveTx) omittedFrom(name *heldName) (omitted []error) {
	for _, n := range slices.Sorted(maps.Keys(r.leftOut)) {
		if r.nameOf(n) != name {
			continue
		}
		for _, o := range r.leftOut[n].named {
			text := fmt.Sprintf("the save of %s left out %s: %s",
				name.subject(), quotePath(r.scanner.Mask(o.path)), errs.Text(o.cause))
			omitted = append(omitted, lossError{r.scanner.Mask(text), o.cause})
		}
		if more := r.leftOut[n].more; more > 0 {
			dir, _ := r.layer(n)
			omitted = append(omitted,
				fmt.Errorf("the save of %s left out %d more paths under %s", name.subject(), more, dir))
		}
	}
	return omitted
}

// quotePath keeps both ends of a long path.
func quotePath(name string) string {
	const end = 100
	if len(name) > 2*end {
		name = name[:end] + "..." + name[len(name)-end:]
	}
	return fmt.Sprintf("%q", name)
}

// lossesOf says what a save of the layers that were read for a name lacks.
func (r *saveTx) lossesOf(name *heldName) (losses []string) {
	for _, err := range r.omittedFrom(name) {
		losses = append(losses, err.Error())
	}
	if r.salvage != nil && r.salvage.hostRestarted {
		losses = append(losses,
			"the host restarted while "+name.subject()+" was in use, so it may lack writes that were not synced")
	}
	return losses
}

// noteSaved remembers how a save of a name went, and shows the losses that its head was given.
func (r *saveTx) noteSaved(name *heldName, losses []string) {
	save := lastSave{losses: losses, omitted: r.omittedFrom(name), isFinal: r.isLast()}
	for n, left := range r.leftOut {
		if left.isRetrievable && r.nameOf(n) == name {
			save.isRetrievable = true
		}
	}
	r.replaceLosses(r.lastSaves[name].losses, losses)
	r.lastSaves[name] = save
}

// replaceLosses takes some losses out of the description, and adds others.
func (l *layerSet) replaceLosses(outdated, added []string) {
	l.description.Update(func(d *description.Sandbox) {
		isOutdated := func(loss string) bool { return slices.Contains(outdated, loss) }
		d.Losses = slices.DeleteFunc(slices.Clone(d.Losses), isOutdated)
		for _, loss := range added {
			if !slices.Contains(d.Losses, loss) {
				d.Losses = append(d.Losses, loss)
			}
		}
	})
}

// showLossesOf tells the sandbox's user what the save that a name starts from lacks. name may be nil.
func (l *layerSet) showLossesOf(name *heldName) {
	if name != nil {
		head, _ := name.Head() // a new name has none
		l.replaceLosses(nil, head.Losses)
	}
}

// omittedBy names the paths that the last saves of some names left out, or returns nil.
func (l *layerSet) omittedBy(names []*heldName) error {
	var omitted []error
	for _, name := range names {
		omitted = append(omitted, l.lastSaves[name].omitted...)
	}
	if len(omitted) == 0 {
		return nil
	}
	return fmt.Errorf("%w whole, but without some files: %w", errs.ErrNotSaved, errors.Join(omitted...))
}

// planToKeepRemains has the engine's files kept if the last save left out some that a user could still copy.
func (l *layerSet) planToKeepRemains() {
	names := l.names()
	if slices.ContainsFunc(names, func(name *heldName) bool { return l.lastSaves[name].isRetrievable }) {
		l.reasonToKeepRemains = l.omittedBy(names)
	}
}

func describeFallback(name *heldName, saved time.Time, why string) string {
	why = printable.Line(strings.ReplaceAll(why, "\n", "; "))
	return fmt.Sprintf("%s went back to its save of %s, and lacks what was written later: %s",
		name.subject(), saved.UTC().Format(time.RFC3339), why)
}

// noteFallback tells a name's next user that its last save is older than what was last written to it.
// It returns the loss, which is empty if the name has no save.
func (n *Namespace) noteFallback(ctx context.Context, name *heldName, why string) (loss string, _ error) {
	err := n.Catalog.Do(ctx, func(t *catalog.Tx) error {
		head, err := name.Head()
		if errors.Is(err, catalog.ErrNotFound) {
			return nil
		}
		last, _ := t.Load(head.Snapshot) // if it is damaged, its use will say so
		loss = describeFallback(name, last.Created, why)
		// This replaces an earlier fallback. What the save itself lacks is still so.
		isFallback := func(old string) bool { return strings.HasPrefix(old, name.subject()+" went back") }
		return t.SetLosses(ctx, name.NameLock, append(slices.DeleteFunc(head.Losses, isFallback), loss))
	})
	if err != nil {
		return "", fmt.Errorf("record that %s went back to an older save: %w", name.subject(), err)
	}
	return loss, nil
}
