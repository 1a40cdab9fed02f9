package e2b

import (
	"errors"
	"net/http"
	"regexp"
	"slices"

	"github.com/sandbox/sandbox"
)

// A volume is the record of a volume that a client has declared. The manager makes the volume itself when it
// is first mounted, for that sandbox's user.
type volume struct {
	ID   string `json:"volumeID"`
	Name string `json:"name"`
	// Token is for reading the volume without a sandbox, which this server does not offer.
	Token string `json:"token"`
}

// A volumeMount is a volume's name, and its path in a sandbox.
type volumeMount struct {
	Name string `json:"name"`
	Path string `json:"path"`
}

func (s *Server) volumesOf(t *tenant) recordStore[volume] {
	return recordStoreOf[volume](s, t, "volumes")
}

// findVolumeLocked returns the tenant's volume of that name. It needs t.mu.
func (s *Server) findVolumeLocked(t *tenant, name string) (volume, error) {
	all, err := s.volumesOf(t).all()
	if err != nil {
		return volume{}, err
	}
	for _, v := range all {
		if v.Name == name {
			return v, nil
		}
	}
	return volume{}, statusError(http.StatusNotFound, "volume %.80q was not found", name)
}

// checkVolumes refuses a new sandbox's mounts unless each volume exists and no other sandbox has it.
func (s *Server) checkVolumes(t *tenant, mounts []volumeMount) error {
	if len(mounts) > maxMounts {
		return badRequest("a sandbox may have %d mounts", maxMounts)
	}
	for _, m := range mounts {
		if _, err := s.lookUpVolume(t, m.Name); err != nil {
			return err
		}
		if err := s.checkUnmounted(t, m.Name); err != nil {
			return err
		}
	}
	return nil
}

// checkUnmounted refuses a volume that one of the tenant's sandboxes has. A paused sandbox counts too, since
// its saved memory would not fit a volume that had changed.
func (s *Server) checkUnmounted(t *tenant, name string) error {
	isWanted := func(m volumeMount) bool { return m.Name == name }
	for _, e := range s.entries() {
		if e.tenant == t && slices.ContainsFunc(e.record.Load().Volumes, isWanted) {
			return statusError(http.StatusConflict, "volume %s is mounted in sandbox %s", name, e.id())
		}
	}
	return nil
}

// lookUpVolume is findVolumeLocked for a caller that does not hold t.mu.
func (s *Server) lookUpVolume(t *tenant, name string) (volume, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return s.findVolumeLocked(t, name)
}

// createVolume serves POST /volumes.
func (s *Server) createVolume(r *http.Request, t *tenant) (reply, error) {
	var req struct{ Name string }
	if err := decode(r.Body, &req); err != nil {
		return reply{}, err
	}
	if !volumeName.MatchString(req.Name) {
		return reply{}, badRequest("%.80q is not a name: use up to 64 letters, digits, '.', '_' and '-', "+
			"and start with a letter or digit", req.Name)
	}
	if err := s.checkDiskLimit(r.Context(), t); err != nil {
		return reply{}, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	made := volume{ID: req.Name, Name: req.Name, Token: "none"}
	all, err := s.volumesOf(t).all()
	switch {
	case err != nil:
		return reply{}, err
	case slices.Contains(all, made):
		return reply{}, statusError(http.StatusConflict, "volume %s exists", made.Name)
	case len(all) >= s.opts.Limits.Volumes:
		return reply{}, statusError(http.StatusTooManyRequests,
			"a key may have %d volumes; delete one first", len(all))
	}
	return reply{status: http.StatusCreated, body: made}, s.volumesOf(t).put(made.Name, made)
}

// listVolumes serves GET /volumes.
func (s *Server) listVolumes(_ *http.Request, t *tenant) (reply, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	all, err := s.volumesOf(t).all()
	return reply{status: http.StatusOK, body: append([]volume{}, all...)}, err
}

// describeVolume serves GET /volumes/{name}.
func (s *Server) describeVolume(r *http.Request, t *tenant) (reply, error) {
	found, err := s.lookUpVolume(t, r.PathValue("name"))
	return reply{status: http.StatusOK, body: found}, err
}

// deleteVolume serves DELETE /volumes/{name}.
func (s *Server) deleteVolume(r *http.Request, t *tenant) (reply, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	found, err := s.findVolumeLocked(t, r.PathValue("name"))
	if err != nil {
		return reply{}, err
	}
	if err := s.checkUnmounted(t, found.Name); err != nil {
		return reply{}, err
	}
	if err := t.manager.RemoveVolume(r.Context(), found.Name); err != nil && !errors.Is(err, sandbox.ErrNotFound) {
		return reply{}, err
	}
	t.hasGarbage.Store(true)
	return noContent, s.volumesOf(t).remove(found.Name)
}

// maxMounts is the library's limit on the mounts of one sandbox. The server checks it first, so that a long
// list costs no look-ups.
const maxMounts = 16

// volumeName matches the names that the library takes. The server checks a name itself, since the library
// first sees it when the volume is mounted.
var volumeName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$`)
