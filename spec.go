package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"time"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// A Spec describes a sandbox. It grants nothing by itself: one that came from a
// file or a client is held to [Config.Ceiling].
type Spec struct {
	// Isolation is the boundaries that the caller accepts.
	Isolation Isolation
	// Persistence is what must survive the sandbox.
	Persistence Persistence
	// KeepFiles has all of an ephemeral sandbox's files saved under a new name if it times out or
	// dies, as [Sandbox.Keep] does. Some engines can keep more than the mounts only if they know at the start.
	KeepFiles bool
	// Name is what a persistent sandbox is resumed by. The default is its first ID.
	Name string
	// Provider, if set, is the only provider to consider. It must still be
	// within Isolation.
	Provider string
	// Require lists features that the provider must have, beyond those that the
	// other fields imply.
	Require []Feature

	// Image is one of:
	//
	//	NAME[:TAG][@DIGEST]   an image in a registry
	//	built:NAME[:TAG]      an image from package build
	//	dockerfile:PATH       the same, built now; see [Config.Build]
	//	oci:DIR[:TAG]         an OCI image layout
	//	docker-archive:FILE   the output of `docker save`
	//	dir:DIR               a root filesystem, copy-on-write
	//	host                  this machine's installed programs, copy-on-write
	//	FILE.wasm, wasm:DIR   WASI commands, named after their files
	Image string
	// Pull asks the registry what a tag means now. Otherwise a tag that was
	// pulled before needs no network.
	Pull bool
	// From is a filesystem or memory snapshot to start from. Where they are empty it
	// supplies User, Dir and a registry's Image, and with memory the provider and limits.
	From snapshot.ID
	// FilesOnly starts from the snapshot's files, without its memory, and even if
	// the image is no longer the one that it was taken over.
	FilesOnly bool
	// Mounts lie over the image. One takes the place of From's at the same path.
	Mounts []Mount

	// Env is added to the image's. Nothing comes from the host's environment.
	Env map[string]string
	// User is "name", "uid", or either with ":group". It overrides the image's.
	User string
	// Dir overrides the image's working directory, and is created if need be.
	Dir string

	// Limits that are set are enforced, or the sandbox is not created. A zero
	// field takes its value from [DefaultLimits] where the provider can enforce
	// it; [Unlimited] turns one off.
	Limits Limits
	// GPUs is how many to attach. Only a provider that has them is chosen.
	GPUs int
	// Lifetime, if set, is when the host ends the sandbox, after saving what is to last.
	Lifetime time.Duration
	// IdleTimeout, if set, does the same once the caller has left the sandbox alone for
	// so long. A call in progress is use, and so are bytes on a connection from Dial.
	// What the guest does by itself is not, nor are Info and Usage.
	IdleTimeout time.Duration
	// Outlive, if set, is how long a persistent sandbox runs on with no owner, after [Sandbox.Detach] or the owner's
	// death. [Manager.Resume] then adopts it with its processes. Meanwhile it has no network and takes no commands, and
	// its limits and Lifetime hold. When the time passes it is stopped, and its files are kept.
	Outlive time.Duration
	// Labels are for [Manager.Find] and [Manager.List]. The guest does not see them.
	Labels map[string]string

	// Egress is what the guest may reach, and the secrets that it may use. With
	// the zero value it has no network.
	Egress egress.Policy

	// Binds show host directories in the guest.
	Binds []Bind
	// AllowNewPrivileges lets setuid programs, such as sudo, work in the guest.
	AllowNewPrivileges bool

	// Reset names the fields whose zero value is meant. Otherwise [Manager.Resume] takes a
	// zero field to mean "as it was". A field that is set is obeyed either way.
	Reset Reset
}

// A Mount is a directory that is kept apart from the image. It covers what was at
// its path, and is copy-on-write: the snapshot itself never changes.
type Mount struct {
	// Path is in the guest. It is created if need be, and may lie inside another mount.
	Path string `json:"path"`
	// Snapshot is a directory snapshot to start from. Without one, the directory
	// is empty and belongs to the sandbox's user.
	Snapshot snapshot.ID `json:"snapshot,omitzero"`
	// Volume, if set, keeps the directory under that name for later sandboxes, one
	// at a time. Snapshot counts only when the volume is new.
	Volume string `json:"volume,omitzero"`
}

// Unlimited is the value of a field of [Limits] that asks for no limit.
const Unlimited = description.Unlimited

// DefaultLimits returns the limits of a sandbox whose [Spec] sets none.
func DefaultLimits() Limits { return description.DefaultLimits() }

// A Reset is a set of [Spec] fields that a resume does not take from the sandbox's last save.
type Reset uint32

// The fields that can be reset.
const (
	// ResetNewPrivileges takes AllowNewPrivileges away. Running processes cannot lose it, so
	// saved memory that had it gives [ErrIncompatible] unless [Spec.FilesOnly] is set.
	ResetNewPrivileges Reset = 1 << iota
	// ResetLifetime and ResetIdleTimeout turn those timeouts off.
	ResetLifetime
	ResetIdleTimeout
	// ResetUser and ResetDir go back to the image's, whatever a snapshot has.
	ResetUser
	ResetDir
	// ResetGPUs detaches them.
	ResetGPUs
	// ResetEnv drops the stored variables, in place of adding to them.
	ResetEnv
	// ResetEngine drops the stored Isolation, Provider and Require, so that the provider is chosen afresh.
	ResetEngine
	// ResetOutlive has the sandbox end with its owner again.
	ResetOutlive

	allResets = 1<<iota - 1
)

// orInherited returns asked, or inherited if asked is zero and reset does not include field.
func orInherited[T comparable](asked, inherited T, reset, field Reset) T {
	if reset&field != 0 {
		return asked
	}
	return cmp.Or(asked, inherited)
}

const (
	allBoundaries = Container | UserKernel | MicroVM | Wasm
	maxBinds      = 64
	maxGPUs       = 1024
)

// orDefault returns the boundaries that a set stands for. The empty set has all but a shared kernel.
func orDefault(set Isolation) Isolation {
	if set == 0 {
		return allBoundaries &^ Container
	}
	return set
}

// clone keeps a caller's later changes from reaching a spec that was checked.
func (s Spec) clone() Spec {
	s.Require = slices.Clone(s.Require)
	s.Mounts = slices.Clone(s.Mounts)
	s.Binds = slices.Clone(s.Binds)
	s.Env = maps.Clone(s.Env)
	s.Labels = maps.Clone(s.Labels)
	return s
}

// settings returns the part of a spec that a description keeps. It has no mounts until the guest has them.
func (s Spec) settings() description.Settings {
	return description.Settings{
		Isolation: s.Isolation, Persistence: s.Persistence, Provider: s.Provider, Require: s.Require,
		Image: s.Image, User: s.User, Dir: s.Dir, Env: s.Env, Limits: s.Limits, GPUs: s.GPUs,
		Lifetime: s.Lifetime, IdleTimeout: s.IdleTimeout, Outlive: s.Outlive, Labels: s.Labels,
		Binds: s.Binds, AllowNewPrivileges: s.AllowNewPrivileges,
	}
}

// specOf returns a spec that asks for a sandbox like the one that d describes. Of
// the mounts it has only the volumes, since a snapshot or a save brings the others.
func specOf(d description.Sandbox) Spec {
	s := d.Settings
	spec := Spec{
		Name: d.Name, KeepFiles: d.KeepFiles, Reset: Reset(d.Reset), Egress: d.Egress,
		Isolation: s.Isolation, Persistence: s.Persistence, Provider: s.Provider, Require: s.Require,
		Image: s.Image, User: s.User, Dir: s.Dir, Env: s.Env, Limits: s.Limits, GPUs: s.GPUs,
		Lifetime: s.Lifetime, IdleTimeout: s.IdleTimeout, Outlive: s.Outlive, Labels: s.Labels,
		Binds: s.Binds, AllowNewPrivileges: s.AllowNewPrivileges,
	}.clone()
	for _, m := range s.Mounts {
		if m.Volume != "" {
			spec.Mounts = append(spec.Mounts, Mount(m))
		}
	}
	if d.HasGateway && !slices.Contains(spec.Require, provider.Egress) {
		spec.Require = append(spec.Require, provider.Egress)
	}
	return spec
}

// describeMounts converts mounts to the type that the internal packages have for them.
func describeMounts(mounts []Mount) (described []description.Mount) {
	for _, m := range mounts {
		described = append(described, description.Mount(m))
	}
	return described
}

// check refuses a spec that makes no sense on any host.
func (s Spec) check() error {
	switch {
	case s.Isolation&^allBoundaries != 0:
		return fmt.Errorf("unknown isolation %q", s.Isolation)
	case s.Reset&^allResets != 0:
		return fmt.Errorf("unknown fields %#x in Spec.Reset", s.Reset&^allResets)
	case s.Image == "":
		return errors.New("no image; set Spec.Image or Config.DefaultImage")
	case s.Dir != "" && !path.IsAbs(s.Dir):
		return fmt.Errorf("working directory %q must be absolute", s.Dir)
	case s.GPUs < 0 || s.GPUs > maxGPUs:
		return fmt.Errorf("%d GPUs is not between 0 and %d", s.GPUs, maxGPUs)
	case len(s.Mounts) > catalog.MaxMounts:
		return description.ErrTooManyMounts
	case s.Lifetime < 0:
		return fmt.Errorf("lifetime %v is negative", s.Lifetime)
	case s.IdleTimeout < 0:
		return fmt.Errorf("idle timeout %v is negative", s.IdleTimeout)
	case s.Outlive < 0:
		return fmt.Errorf("the time to outlive the owner, %v, is negative", s.Outlive)
	}
	if err := checkPersistence(s.Persistence, s.Name); err != nil {
		return err
	}
	for _, secret := range s.Egress.Secrets {
		if _, isPlain := s.Env[secret.Name]; isPlain {
			return fmt.Errorf("%s is both a secret and a variable", secret.Name)
		}
	}
	for _, broker := range s.Egress.Brokers {
		if _, isPlain := s.Env[broker.Name]; isPlain {
			return fmt.Errorf("%s is both a broker's credential and a variable", broker.Name)
		}
	}
	for _, mount := range describeMounts(s.Mounts) {
		if err := mount.Check(); err != nil {
			return err
		}
	}
	return errors.Join(
		description.CheckText(s.Image, s.User, s.Dir),
		description.CheckEnv(s.Env),
		description.CheckLimits(s.Limits),
		checkBinds(s.Binds),
		catalog.CheckLabels(s.Labels),
	)
}

// checkOutlive is apart from check, since a fork or a pool's member keeps its Outlive until it has a name.
func (s Spec) checkOutlive() error {
	if s.Outlive > 0 && s.Persistence == Ephemeral {
		return errs.Invalidf("spec", "Spec.Outlive needs a name and a persistence, or nothing could adopt the sandbox")
	}
	return nil
}

func checkPersistence(level Persistence, name string) error {
	switch {
	case level > Memory:
		return fmt.Errorf("unknown persistence %d", level)
	case name == "":
		return nil
	case level == Ephemeral:
		return fmt.Errorf("the name %.80q needs a persistence, or there is nothing to resume", name)
	}
	return catalog.CheckName(name)
}

func checkBinds(binds []Bind) error {
	if len(binds) > maxBinds {
		return fmt.Errorf("%d binds, and the most is %d", len(binds), maxBinds)
	}
	for i, bind := range binds {
		if bind.Host == "" {
			return fmt.Errorf("the bind at %q names no host directory", bind.Guest)
		}
		if err := description.CheckText(bind.Host); err != nil {
			return err
		}
		if err := description.CheckTarget("bind", bind.Guest); err != nil {
			return err
		}
		target := path.Clean(bind.Guest)
		for _, earlier := range binds[:i] {
			// The inner one's mount point would be made in the host's directory.
			if other := path.Clean(earlier.Guest); tree.Within(other, target) || tree.Within(target, other) {
				return fmt.Errorf("bind targets %q and %q overlap", other, target)
			}
		}
	}
	return nil
}
