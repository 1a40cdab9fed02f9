package compose

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"

	"github.com/sandbox/sandbox/egress"
)

const maxAliases = 1024

// readNetworks links a service to each that shares a network with it, under all of that one's names.
func (r *reader) readNetworks(s *Service, model *types.Project, config types.ServiceConfig) {
	switch mode := config.NetworkMode; {
	case strings.HasPrefix(mode, types.ServicePrefix):
		r.leaveOut(s.Name, "reach that service by its name, and not as localhost", "network_mode")
	case mode != "" && mode != "none" && mode != "bridge":
		r.refuse(s.Name, "a sandbox shares no network with the host or with a container", "network_mode")
	}
	own := networksOf(model, config)
	s.isIsolated = config.NetworkMode != "bridge"
	for name := range own {
		s.isIsolated = s.isIsolated && model.Networks[name].Internal
	}
	targets := map[string]string{} // by alias
	for _, name := range slices.Sorted(maps.Keys(model.Services)) {
		for _, alias := range aliasesOn(own, model, model.Services[name]) {
			targets[strings.ToLower(alias)] = name
		}
	}
	for name, other := range model.Services { // no other service's alias takes a service's own name
		if slices.Contains(aliasesOn(own, model, other), name) && name == strings.ToLower(name) {
			targets[name] = name
		}
	}
	for _, link := range config.Links {
		if name, alias, hasAlias := strings.Cut(link, ":"); hasAlias {
			targets[strings.ToLower(alias)] = name
		}
	}
	if len(targets) > maxAliases {
		r.refuse(s.Name, fmt.Sprintf("its networks have more than %d names", maxAliases), "networks")
		return
	}
	for _, alias := range slices.Sorted(maps.Keys(targets)) {
		link := egress.Link{Name: targets[alias], Alias: alias}
		if (egress.Policy{Links: []egress.Link{link}}).Check() == nil { // no program could look up any other name
			s.Links = append(s.Links, link)
		}
	}
}

// networksOf returns a service's networks, or those of the service whose network it asks to share.
func networksOf(model *types.Project, s types.ServiceConfig) map[string]*types.ServiceNetworkConfig {
	if name, isShared := strings.CutPrefix(s.NetworkMode, types.ServicePrefix); isShared {
		networks := map[string]*types.ServiceNetworkConfig{}
		for network := range model.Services[name].Networks {
			networks[network] = nil
		}
		return networks
	}
	return s.Networks
}

// aliasesOn returns the names that a service has on any of some networks.
func aliasesOn(
	networks map[string]*types.ServiceNetworkConfig, model *types.Project, s types.ServiceConfig,
) (names []string) {
	for name, joined := range networksOf(model, s) {
		if _, isShared := networks[name]; !isShared {
			continue
		}
		names = append(names, s.Name, s.ContainerName, s.Hostname)
		if joined != nil {
			names = append(names, joined.Aliases...)
		}
	}
	return slices.DeleteFunc(names, func(name string) bool { return name == "" })
}
