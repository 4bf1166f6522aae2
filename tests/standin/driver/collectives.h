// NCCL's operations, carried out over sockets. Failures are thrown as std::runtime_error.
#pragma once

// nccl.h includes CUDA's small float types, which it does not need and whose own headers no wheel of torch
// has.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

#include <set>
#include <string>
#include <vector>

struct ncclComm {
    std::string name;
    int size, rank, device;
    std::vector<std::vector<int>> sockets;  // [peer][lane]
    std::set<std::pair<int, bool>> links;   // (peer, whether this rank sends)
    int splits = 0;
    int64_t charged_bytes = 0;
    bool closed = false;
};

namespace standin {

// Each direction has its own socket, so that the order of a group's sends and receives does not matter.
enum Lane { COLLECTIVE_LANE, UPWARD_LANE, DOWNWARD_LANE, LANES };
enum class Kind { all_reduce, reduce, reduce_scatter, all_gather, broadcast, send, receive };

// What the ranks of a call must agree on.
struct Signature {
    Kind kind;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t reduction = ncclSum;
    int root = -1;
    bool operator==(const Signature&) const = default;
};

struct Call {
    ncclComm* communicator;
    Signature signature;
    const void* input;
    void* output;
    int peer = -1;  // of a send or a receive
};

const char* name_of(Kind kind);
size_t element_bytes(ncclDataType_t type);
void run_group(std::vector<Call> calls);

}  // namespace standin
