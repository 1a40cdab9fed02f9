package e2b

import (
	"errors"
	"net/http"
	"slices"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/catalog"
)

// A volume is only declared here. The manager makes it when it is first mounted, for that sandbox's user.
type volume struct {
	ID   string `json:"volumeID"`
	Name string `json:"name"`
	// Token is for reading it without a sandbox, which this server does not offer.
	Token string `json:"token"`
}

type volumeMount struct {
	Name string `json:"name"`
	Path string `json:"path"`
}

func (s *Server) volumesOf(t *tenant) shelf[volume] { return shelfOf[volume](s, t, "volumes") }

// findVolume needs the tenant's lock.
func (s *Server) findVolume(t *tenant, name string) (volume, error) {
	all, err := s.volumesOf(t).all()
	if i := slices.IndexFunc(all, func(v volume) bool { return v.Name == name }); i >= 0 {
		return all[i], nil
	}
	if err == nil {
		err = refusal(http.StatusNotFound, "volume %.80q was not found", name)
	}
	return volume{}, err
}

func (s *Server) checkVolumes(t *tenant, mounts []volumeMount) error {
	if len(mounts) > catalog.MaxMounts {
		return badRequest("a sandbox may have %d mounts", catalog.MaxMounts)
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

// checkUnmounted counts a paused sandbox too, whose memory would not fit a volume that had changed.
func (s *Server) checkUnmounted(t *tenant, name string) error {
	for _, e := range s.entries() {
		if e.tenant == t && slices.ContainsFunc(e.record.Load().Volumes, func(m volumeMount) bool { return m.Name == name }) {
			return refusal(http.StatusConflict, "volume %s is mounted in sandbox %s", name, e.id())
		}
	}
	return nil
}

func (s *Server) lookUpVolume(t *tenant, name string) (volume, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return s.findVolume(t, name)
}

func (s *Server) createVolume(r *http.Request, t *tenant) (reply, error) {
	var asked struct{ Name string }
	if err := decode(r.Body, &asked); err != nil {
		return reply{}, err
	}
	if err := catalog.CheckName(asked.Name); err != nil {
		return reply{}, badRequest("%v", err)
	}
	if err := s.checkRoom(r.Context(), t); err != nil {
		return reply{}, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	made := volume{asked.Name, asked.Name, "none"}
	switch all, err := s.volumesOf(t).all(); {
	case err != nil:
		return reply{}, err
	case slices.Contains(all, made):
		return reply{}, refusal(http.StatusConflict, "volume %s exists", made.Name)
	case len(all) >= s.opts.Limits.Volumes:
		return reply{}, refusal(http.StatusTooManyRequests, "a key may have %d volumes; delete one first", len(all))
	}
	return reply{status: http.StatusCreated, body: made}, s.volumesOf(t).put(made.Name, made)
}

func (s *Server) listVolumes(_ *http.Request, t *tenant) (reply, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	all, err := s.volumesOf(t).all()
	return reply{status: http.StatusOK, body: append([]volume{}, all...)}, err
}

func (s *Server) describeVolume(r *http.Request, t *tenant) (reply, error) {
	found, err := s.lookUpVolume(t, r.PathValue("name"))
	return reply{status: http.StatusOK, body: found}, err
}

func (s *Server) deleteVolume(r *http.Request, t *tenant) (reply, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	found, err := s.findVolume(t, r.PathValue("name"))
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
