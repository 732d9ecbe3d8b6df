#include "edges.hpp"

#include <algorithm>
#include <optional>

Predecessors find_predecessors(const Graph &graph) {
    struct History {
        std::optional<uint32_t> writer;
        std::vector<uint32_t> readers;
    };
    std::vector<History> buffers(graph.num_buffers);
    Predecessors all;
    for (const Task &task : graph.tasks) {
        History &output = buffers[task.output];
        std::vector<uint32_t> before = std::move(output.readers);
        // Readers follow the last writer, which makes an edge from it redundant.
        if (before.empty() && output.writer) before.push_back(*output.writer);
        output = {task.params.id, {}};
        for (size_t i = 0; i < task.params.num_inputs; i++) {
            History &input = buffers[task.inputs[i]];
            if (input.writer) before.push_back(*input.writer);
            input.readers.push_back(task.params.id);
        }
        std::sort(before.begin(), before.end());
        before.erase(std::unique(before.begin(), before.end()), before.end());
        all.push_back(std::move(before));
    }
    return all;
}

Handles::Handles(const Graph &graph) : first{0} {
    const Predecessors predecessors = find_predecessors(graph);
    std::vector<uint32_t> successors(predecessors.size()), vacant;
    for (const auto &some : predecessors)
        for (uint32_t task : some) successors[task]++;
    for (size_t i = 0; i < predecessors.size(); i++) {
        for (uint32_t task : predecessors[i]) {
            before.push_back(slot[task]);
            if (--successors[task] == 0) vacant.push_back(slot[task]);
        }
        first.push_back(uint32_t(before.size()));
        if (vacant.empty()) vacant.push_back(uint32_t(num_slots++));
        slot.push_back(successors[i] ? vacant.back() : NONE);
        if (successors[i]) vacant.pop_back();
    }
}
