# Generated from the settings by `make crd`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: replaybuffers.replaymesh.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: replaymesh.dev
  scope: Namespaced
  names:
    kind: ReplayBuffer
    plural: replaybuffers
    singular: replaybuffer
    shortNames:
    - rb
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.shards
        statusReplicasPath: .status.shards
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      priority: 0
    - name: Shards
      type: integer
      jsonPath: .spec.shards
      priority: 0
    - name: Serving
      type: integer
      jsonPath: .status.readyShards
      priority: 0
    - name: Items
      type: integer
      jsonPath: .status.items
      priority: 0
    - name: Memory
      type: string
      jsonPath: .spec.memory
      priority: 0
    - name: State
      type: string
      jsonPath: .status.conditions[?(@.type=="Settled")].reason
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Address
      type: string
      jsonPath: .status.address
      priority: 1
    - name: External
      type: string
      jsonPath: .status.externalAddress
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Settled")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: An experience replay buffer, sharded over pods.
        type: object
        required:
        - spec
        properties:
          spec:
            description: The shards to run, and the tables that they hold.
            type: object
            required:
            - tables
            properties:
              shards:
                description: How many processes share the tables. Items are handed over when it changes.
                type: integer
                format: int64
                minimum: 1
                maximum: 256
                default: 1
              memory:
                description: Each shard's memory limit, at least 192Mi. The store's budget follows from
                  it. Editing it restarts the shards one by one.
                x-kubernetes-int-or-string: true
                pattern: ^([0-9]{1,19}(\.[0-9]{1,9})?)([KMGTP]i|[kMGTP])?$
                maxLength: 32
                default: 1Gi
              storage:
                description: A volume for each shard. Without it, data lives in memory only.
                type: object
                required:
                - size
                properties:
                  size:
                    description: Each shard's volume, such as 20Gi. It can grow if its storage class allows.
                    x-kubernetes-int-or-string: true
                    pattern: ^([0-9]{1,19}(\.[0-9]{1,9})?)([KMGTP]i|[kMGTP])?$
                    maxLength: 32
                  storageClassName:
                    description: 'The volumes'' storage class. Default: the cluster''s.'
                    type: string
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    minLength: 1
                    maxLength: 253
                  whenDeleted:
                    description: Whether the volumes outlive this resource.
                    type: string
                    enum:
                    - Retain
                    - Delete
                    maxLength: 6
                    default: Retain
                x-kubernetes-validations:
                - rule: 'type(self.size) == int ? self.size > 0 : quantity(self.size).isGreaterThan(quantity(''0''))'
                  message: size must be above 0
                - rule: 'has(self.storageClassName) ? has(oldSelf.storageClassName) && self.storageClassName
                    == oldSelf.storageClassName : !has(oldSelf.storageClassName)'
                  message: 'storageClassName cannot be changed: make a new ReplayBuffer, and carry the
                    data over with `replaymesh save` and `load`'
              encryption:
                description: Encrypt traffic with ZeroMQ CURVE. A token is required either way.
                type: boolean
                default: false
              expose:
                description: A Service for clients outside the cluster, named <name>-external. Needs encryption.
                  Changes without a restart.
                type: object
                properties:
                  type:
                    description: The type of the Service.
                    type: string
                    enum:
                    - LoadBalancer
                    - NodePort
                    maxLength: 12
                    default: LoadBalancer
                  annotations:
                    description: Put on the Service, such as to ask a cloud for an internal load balancer.
                    type: object
                    maxProperties: 48
                    additionalProperties: &id001
                      type: string
                      maxLength: 4096
                    x-kubernetes-validations: &id002
                    - rule: self.all(key, size(key) <= 253 && key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                      message: a key of annotations must look like example.com/name, in at most 253 characters
                    default: {}
                  sourceRanges:
                    description: 'The IPv4 networks that the load balancer admits, such as 192.0.2.0/24.
                      Default: all.'
                    type: array
                    maxItems: 64
                    items:
                      type: string
                      pattern: ^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])\.){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])/(3[0-2]|[12]?[0-9])$
                      maxLength: 18
                    default: []
                x-kubernetes-validations:
                - rule: self.type == 'LoadBalancer' || size(self.sourceRanges) == 0
                  message: 'sourceRanges needs type: LoadBalancer, as a node port admits whoever reaches
                    the node'
                - rule: self.sourceRanges.all(text, [text.replace('/', '.').split('.')].all(n, (((int(n[0])
                    * 256 + int(n[1])) * 256 + int(n[2])) * 256 + int(n[3])) % [4294967296, 2147483648,
                    1073741824, 536870912, 268435456, 134217728, 67108864, 33554432, 16777216, 8388608,
                    4194304, 2097152, 1048576, 524288, 262144, 131072, 65536, 32768, 16384, 8192, 4096,
                    2048, 1024, 512, 256, 128, 64, 32, 16, 8, 4, 2, 1][int(n[4])] == 0))
                  message: 'an entry of sourceRanges has bits set beyond its prefix: write 192.0.2.0/24
                    for a network, or 192.0.2.7/32 for one address'
              suspend:
                description: Run no pods, and keep the volumes. Needs storage.
                type: boolean
                default: false
              podTemplate:
                description: Merged over the generated pod template, whose container is named shard. Editing
                  it restarts the shards one by one.
                type: object
                properties: &id003
                  metadata:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  spec:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                default: {}
              tables:
                description: The buffer's tables. More may be added later. One is removed only if the
                  annotation replaymesh.dev/remove-tables names it.
                type: array
                minItems: 1
                maxItems: 64
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
                items:
                  type: object
                  required:
                  - capacity
                  properties:
                    name:
                      description: What clients call the table.
                      type: string
                      pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$
                      minLength: 1
                      maxLength: 63
                      default: replay
                    capacity:
                      description: Items in the whole buffer. Each shard holds an equal part. Changes
                        without a restart.
                      type: integer
                      format: int64
                      minimum: 1
                      maximum: 1000000000000
                    sampler:
                      description: Which items are drawn.
                      type: string
                      enum:
                      - prioritized
                      - uniform
                      - fifo
                      - lifo
                      - highest
                      - lowest
                      maxLength: 11
                      default: prioritized
                    remover:
                      description: Which item leaves when the table is full.
                      type: string
                      enum:
                      - prioritized
                      - uniform
                      - fifo
                      - lifo
                      - highest
                      - lowest
                      maxLength: 11
                      default: fifo
                    whenFull:
                      description: evict makes room; block makes writers wait.
                      type: string
                      enum:
                      - evict
                      - block
                      maxLength: 5
                      default: evict
                    alpha:
                      description: An item's mass is (abs(priority) + epsilon) ** alpha. Changes without
                        a restart.
                      type: number
                      minimum: 0
                      maximum: 5
                      default: 0.6
                    epsilon:
                      description: 'Keeps items of priority 0 drawable: see alpha. Changes without a restart.'
                      type: number
                      minimum: 0
                      maximum: 1000000000
                      default: 1.0e-06
                    defaultPriority:
                      description: 'For an item written without a priority. max: the highest set on its
                        shard, else 1. advantage: from lambda_return - value.'
                      type: string
                      enum:
                      - max
                      - advantage
                      maxLength: 9
                      default: max
                    priorityDecay:
                      description: Each draw multiplies the item's mass by this, until its priority is
                        next set. Changes without a restart.
                      type: number
                      minimum: 0
                      maximum: 1
                      default: 1.0
                    maxTimesSampled:
                      description: An item leaves after this many deliveries.
                      type: integer
                      format: int64
                      minimum: 1
                      maximum: 1000000000
                    minSize:
                      description: Sampling waits until the whole buffer has first held this many items.
                        Changes without a restart.
                      type: integer
                      format: int64
                      minimum: 0
                      maximum: 1000000000000
                      default: 1
                    samplesPerInsert:
                      description: The replay ratio. Writers or samplers wait to keep it. Changes without
                        a restart.
                      type: number
                      minimum: 0
                      exclusiveMinimum: true
                      maximum: 1000000000
                    tolerance:
                      description: 'How many sampled items the ratio may be off by. Default: samplesPerInsert
                        times a tenth of minSize, or times 100, and at least 1024. Changes without a restart.'
                      type: number
                      minimum: 0
                      maximum: 1000000000000000
                    item:
                      description: What is drawn. A group is the rows of one call of extend.
                      type: string
                      enum:
                      - step
                      - sequence
                      - episode
                      - group
                      maxLength: 8
                      default: step
                    nStep:
                      description: Return rewards summed over this many steps.
                      type: integer
                      format: int64
                      minimum: 1
                      maximum: 10000
                    gamma:
                      description: The discount for nStep and tdLambda.
                      type: number
                      minimum: 0
                      maximum: 1
                      default: 0.99
                    length:
                      description: The steps in a sequence item.
                      type: integer
                      format: int64
                      minimum: 1
                      maximum: 1000000
                    stride:
                      description: A sequence starts at every stride-th step.
                      type: integer
                      format: int64
                      minimum: 1
                      maximum: 1000000
                      default: 1
                    boundary:
                      description: At an episode's end, sequences are padded, dropped, or cross into the
                        next. With overhang they are padded, and go on starting up to its last step.
                      type: string
                      enum:
                      - pad
                      - drop
                      - cross
                      - overhang
                      maxLength: 8
                      default: pad
                    tdLambda:
                      description: Sequences and episodes gain lambda_return.
                      type: number
                      minimum: 0
                      maximum: 1
                    maxPolicyLag:
                      description: Items leave once their policy_version is further than this behind policyTopic's.
                        Changes without a restart.
                      type: integer
                      format: int64
                      minimum: 0
                      maximum: 1000000000000000
                    policyTopic:
                      description: The topic that maxPolicyLag follows. Changes without a restart.
                      type: string
                      minLength: 1
                      maxLength: 256
                      default: policy
                    spill:
                      description: Keep large values on the volume, which then bounds the table. Needs
                        storage.
                      type: boolean
                    stages:
                      description: An item is claimed and updated at each of these, and only then drawn.
                      type: array
                      maxItems: 16
                      items:
                        type: string
                        pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$
                        minLength: 1
                        maxLength: 63
                      x-kubernetes-validations:
                      - rule: self.all(a, self.exists_one(b, a == b))
                        message: stages has a name twice
                    maxAttempts:
                      description: An item is dropped once this many claims of it at one stage have ended
                        with no update. Changes without a restart.
                      type: integer
                      format: int64
                      minimum: 1
                      maximum: 1000000000
                    fields:
                      description: Settings by dotted path. The first step decides what they leave open.
                      type: object
                      maxProperties: 1024
                      additionalProperties:
                        type: object
                        properties:
                          dtype:
                            description: 'The type of its elements. Default: the first step''s.'
                            type: string
                            enum:
                            - bool
                            - int8
                            - int16
                            - int32
                            - int64
                            - uint8
                            - uint16
                            - uint32
                            - uint64
                            - float16
                            - bfloat16
                            - float32
                            - float64
                            - complex64
                            - complex128
                            - str
                            - bytes
                            - json
                            maxLength: 10
                          shape:
                            description: 'The shape in one step; if ragged, without the varying axis.
                              Default: the first step''s.'
                            type: array
                            maxItems: 16
                            items:
                              type: integer
                              minimum: 0
                              maximum: 2147483647
                          stack:
                            description: Written one frame at a time, returned as the last this many frames.
                            type: integer
                            format: int64
                            minimum: 1
                            maximum: 1024
                          ragged:
                            description: The first axis varies from step to step.
                            type: boolean
                            default: false
                          optional:
                            description: Steps may leave it out, and then store zeros.
                            type: boolean
                            default: false
                          at:
                            description: 'first: a sequence returns its first step''s only.'
                            type: string
                            enum:
                            - first
                            maxLength: 5
                          compress:
                            description: 'Lossless: auto (image-like fields), true or false. Lossy, for
                              uint8 images: jpeg.'
                            x-kubernetes-preserve-unknown-fields: true
                            enum:
                            - auto
                            - true
                            - false
                            - jpeg
                            default: auto
                          quality:
                            description: 'For compress: jpeg. Default: 90.'
                            type: integer
                            format: int64
                            minimum: 1
                            maximum: 100
                          nStep:
                            description: 'What an n-step item shows: its first step''s value, the discounted
                              sum, or its last step''s. Default: first, unless the field has a role.'
                            type: string
                            enum:
                            - first
                            - sum
                            - last
                            maxLength: 5
                          mutable:
                            description: update may overwrite it.
                            type: boolean
                          future:
                            description: 'Batches gain future_<path>: its next_ value at a step drawn
                              from the rest of the episode.'
                            type: boolean
                          shared:
                            description: A group has one value of it for all its rows.
                            type: boolean
                          stage:
                            description: The stage whose update writes it. It needs a dtype.
                            type: string
                            pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$
                            minLength: 1
                            maxLength: 63
                        x-kubernetes-validations:
                        - rule: '!(has(self.stack) && self.ragged)'
                          message: 'stack needs frames of one size: it cannot be used with ragged'
                        - rule: '!has(self.dtype) || !(self.dtype in [''str'', ''bytes'', ''json'']) ||
                            !((has(self.shape) && size(self.shape) > 0) || has(self.stack) || (self.ragged
                            && self.dtype == ''json''))'
                          message: a str, bytes or json field takes no shape or stack, and a json field
                            is not ragged
                        - rule: '!has(self.nStep) || self.nStep != ''sum'' || !(has(self.stack) || self.ragged
                            || (has(self.dtype) && !self.dtype.contains(''float'')))'
                          message: 'nStep: sum needs floats of one size, with no stack'
                        - rule: '!has(self.mutable) || !self.mutable || !(has(self.stack) || self.ragged
                            || (has(self.nStep) && self.nStep == ''sum'') || (has(self.dtype) && self.dtype
                            in [''str'', ''bytes'', ''json'']))'
                          message: 'mutable needs values of one size, with no stack and no nStep: sum'
                        - rule: '!has(self.future) || !self.future || !(has(self.stack) || (has(self.mutable)
                            && self.mutable))'
                          message: future cannot be used with stack or mutable on the same field
                        anyOf:
                        - properties:
                            compress:
                              enum:
                              - jpeg
                            dtype:
                              enum:
                              - uint8
                            ragged:
                              enum:
                              - false
                            shape:
                              minItems: 2
                              maxItems: 3
                        - properties:
                            compress:
                              enum:
                              - auto
                              - true
                              - false
                          not:
                            required:
                            - quality
                      default: {}
                    roles:
                      description: Gives the reserved meanings, such as the reward's, to other paths.
                      type: object
                      properties:
                        reward:
                          description: The dotted path of the reward.
                          type: string
                          minLength: 1
                          maxLength: 512
                        terminated:
                          description: The dotted path of the flag for an end with nothing to bootstrap
                            from.
                          type: string
                          minLength: 1
                          maxLength: 512
                        truncated:
                          description: The dotted path of the flag for an end by a time limit.
                          type: string
                          minLength: 1
                          maxLength: 512
                        done:
                          description: The dotted path of the flag for an end of either kind.
                          type: string
                          minLength: 1
                          maxLength: 512
                        value:
                          description: The dotted path of the value estimate, for tdLambda.
                          type: string
                          minLength: 1
                          maxLength: 512
                        policy_version:
                          description: The dotted path of the policy's version, for maxPolicyLag.
                          type: string
                          minLength: 1
                          maxLength: 512
                        next:
                          description: The pattern of the following step's fields, where * stands for
                            this step's.
                          type: string
                          pattern: ^([^*]+\*[^*]*|\*[^*]+)$
                          minLength: 1
                          maxLength: 512
                        policyVersion:
                          description: The dotted path of the policy's version, for maxPolicyLag.
                          type: string
                          minLength: 1
                          maxLength: 512
                      x-kubernetes-validations:
                      - rule: '!(has(self.reward) && has(self.terminated) && self.reward == self.terminated)
                          && !(has(self.reward) && has(self.truncated) && self.reward == self.truncated)
                          && !(has(self.reward) && has(self.done) && self.reward == self.done) && !(has(self.reward)
                          && has(self.value) && self.reward == self.value) && !(has(self.reward) && has(self.policy_version)
                          && self.reward == self.policy_version) && !(has(self.reward) && has(self.policyVersion)
                          && self.reward == self.policyVersion) && !(has(self.terminated) && has(self.truncated)
                          && self.terminated == self.truncated) && !(has(self.terminated) && has(self.done)
                          && self.terminated == self.done) && !(has(self.terminated) && has(self.value)
                          && self.terminated == self.value) && !(has(self.terminated) && has(self.policy_version)
                          && self.terminated == self.policy_version) && !(has(self.terminated) && has(self.policyVersion)
                          && self.terminated == self.policyVersion) && !(has(self.truncated) && has(self.done)
                          && self.truncated == self.done) && !(has(self.truncated) && has(self.value)
                          && self.truncated == self.value) && !(has(self.truncated) && has(self.policy_version)
                          && self.truncated == self.policy_version) && !(has(self.truncated) && has(self.policyVersion)
                          && self.truncated == self.policyVersion) && !(has(self.done) && has(self.value)
                          && self.done == self.value) && !(has(self.done) && has(self.policy_version)
                          && self.done == self.policy_version) && !(has(self.done) && has(self.policyVersion)
                          && self.done == self.policyVersion) && !(has(self.value) && has(self.policy_version)
                          && self.value == self.policy_version) && !(has(self.value) && has(self.policyVersion)
                          && self.value == self.policyVersion) && !(has(self.policy_version) && has(self.policyVersion)
                          && self.policy_version == self.policyVersion)'
                        message: roles gives two roles to one path
                      - rule: '!(has(self.policyVersion) && has(self.policy_version))'
                        message: roles names policy_version twice
                  x-kubernetes-validations:
                  - rule: self.minSize <= self.capacity
                    message: minSize is above capacity, so sampling could never start
                  - rule: self.whenFull != 'block' || has(self.maxTimesSampled)
                    message: 'whenFull: block needs maxTimesSampled, or no item would ever leave'
                  - rule: '!has(self.samplesPerInsert) || !has(self.maxTimesSampled) || double(self.samplesPerInsert)
                      <= double(self.maxTimesSampled)'
                    message: samplesPerInsert is above maxTimesSampled, so the ratio could never be reached
                  - rule: '!has(self.tolerance) || has(self.samplesPerInsert)'
                    message: tolerance needs samplesPerInsert
                  - rule: '!has(self.nStep) || self.item == ''step'''
                    message: 'nStep needs item: step; a sequence or an episode has tdLambda instead'
                  - rule: self.item != 'sequence' || has(self.length)
                    message: 'item: sequence needs length'
                  - rule: self.item == 'sequence' || (!has(self.length) && self.stride == 1 && self.boundary
                      == 'pad')
                    message: 'length, stride and boundary need item: sequence'
                  - rule: '!has(self.tdLambda) || self.item in [''sequence'', ''episode'']'
                    message: 'tdLambda needs item: sequence or item: episode'
                  - rule: self.defaultPriority != 'advantage' || has(self.tdLambda)
                    message: 'defaultPriority: advantage needs tdLambda'
                  - rule: double(self.priorityDecay) == 1.0 || self.sampler == 'prioritized'
                    message: 'priorityDecay needs sampler: prioritized'
                  - rule: self.item == 'sequence' || !has(self.fields) || self.fields.all(path, !has(self.fields[path].at))
                    message: 'a field with at: first needs item: sequence'
                  - rule: has(self.nStep) || !has(self.fields) || self.fields.all(path, !has(self.fields[path].nStep))
                    message: a field with nStep needs a table with nStep
                  - rule: (self.item == 'step' && !has(self.maxTimesSampled)) || !has(self.fields) ||
                      self.fields.all(path, !has(self.fields[path].future) || !self.fields[path].future)
                    message: 'a field with future needs item: step, and no maxTimesSampled'
                  - rule: '!has(self.stages) || size(self.stages) == 0 || (self.item in [''step'', ''group'']
                      && !has(self.nStep) && !(has(self.spill) && self.spill))'
                    message: 'stages need item: step or item: group, and cannot be used with nStep or
                      spill'
                  - rule: '!has(self.maxAttempts) || (has(self.stages) && size(self.stages) > 0)'
                    message: maxAttempts needs stages
                  - rule: self.item == 'group' || !has(self.fields) || self.fields.all(path, !has(self.fields[path].shared)
                      || !self.fields[path].shared)
                    message: 'a shared field needs item: group'
                  - rule: 'has(self.sampler) ? has(oldSelf.sampler) && self.sampler == oldSelf.sampler
                      : !has(oldSelf.sampler)'
                    message: 'sampler cannot be changed: add a table of another name with the new settings'
                  - rule: 'has(self.remover) ? has(oldSelf.remover) && self.remover == oldSelf.remover
                      : !has(oldSelf.remover)'
                    message: 'remover cannot be changed: add a table of another name with the new settings'
                  - rule: 'has(self.whenFull) ? has(oldSelf.whenFull) && self.whenFull == oldSelf.whenFull
                      : !has(oldSelf.whenFull)'
                    message: 'whenFull cannot be changed: add a table of another name with the new settings'
                  - rule: 'has(self.defaultPriority) ? has(oldSelf.defaultPriority) && self.defaultPriority
                      == oldSelf.defaultPriority : !has(oldSelf.defaultPriority)'
                    message: 'defaultPriority cannot be changed: add a table of another name with the
                      new settings'
                  - rule: 'has(self.maxTimesSampled) ? has(oldSelf.maxTimesSampled) && self.maxTimesSampled
                      == oldSelf.maxTimesSampled : !has(oldSelf.maxTimesSampled)'
                    message: 'maxTimesSampled cannot be changed: add a table of another name with the
                      new settings'
                  - rule: 'has(self.item) ? has(oldSelf.item) && self.item == oldSelf.item : !has(oldSelf.item)'
                    message: 'item cannot be changed: add a table of another name with the new settings'
                  - rule: 'has(self.nStep) ? has(oldSelf.nStep) && self.nStep == oldSelf.nStep : !has(oldSelf.nStep)'
                    message: 'nStep cannot be changed: add a table of another name with the new settings'
                  - rule: 'has(self.gamma) ? has(oldSelf.gamma) && self.gamma == oldSelf.gamma : !has(oldSelf.gamma)'
                    message: 'gamma cannot be changed: add a table of another name with the new settings'
                  - rule: 'has(self.length) ? has(oldSelf.length) && self.length == oldSelf.length : !has(oldSelf.length)'
                    message: 'length cannot be changed: add a table of another name with the new settings'
                  - rule: 'has(self.stride) ? has(oldSelf.stride) && self.stride == oldSelf.stride : !has(oldSelf.stride)'
                    message: 'stride cannot be changed: add a table of another name with the new settings'
                  - rule: 'has(self.boundary) ? has(oldSelf.boundary) && self.boundary == oldSelf.boundary
                      : !has(oldSelf.boundary)'
                    message: 'boundary cannot be changed: add a table of another name with the new settings'
                  - rule: 'has(self.tdLambda) ? has(oldSelf.tdLambda) && self.tdLambda == oldSelf.tdLambda
                      : !has(oldSelf.tdLambda)'
                    message: 'tdLambda cannot be changed: add a table of another name with the new settings'
                  - rule: 'has(self.spill) ? has(oldSelf.spill) && self.spill == oldSelf.spill : !has(oldSelf.spill)'
                    message: 'spill cannot be changed: add a table of another name with the new settings'
                  - rule: 'has(self.stages) ? has(oldSelf.stages) && self.stages == oldSelf.stages : !has(oldSelf.stages)'
                    message: 'stages cannot be changed: add a table of another name with the new settings'
                  - rule: 'has(self.fields) ? has(oldSelf.fields) && self.fields == oldSelf.fields : !has(oldSelf.fields)'
                    message: 'fields cannot be changed: add a table of another name with the new settings'
                  - rule: 'has(self.roles) ? has(oldSelf.roles) && self.roles == oldSelf.roles : !has(oldSelf.roles)'
                    message: 'roles cannot be changed: add a table of another name with the new settings'
              defaultTable:
                description: 'The table for clients that name none. Default: the only one, or else the
                  one named replay. Changes without a restart.'
                type: string
                minLength: 1
                maxLength: 63
              allowedNamespaces:
                description: Other namespaces whose pods the NetworkPolicy admits. Changes without a restart.
                type: array
                maxItems: 256
                items:
                  type: string
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  minLength: 1
                  maxLength: 63
              inheritedMetadata:
                description: Put on every object that is made for the buffer. Changes without a restart.
                type: object
                properties:
                  labels:
                    description: The operator's own labels take precedence.
                    type: object
                    maxProperties: 48
                    additionalProperties:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$
                    x-kubernetes-validations:
                    - rule: self.all(key, size(key) <= 253 && key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                      message: a key of labels must look like example.com/name, in at most 253 characters
                    default: {}
                  annotations:
                    description: The operator's own annotations take precedence.
                    type: object
                    maxProperties: 48
                    additionalProperties: *id001
                    x-kubernetes-validations: *id002
                    default: {}
              recovery:
                description: What the operator does about a lost volume. Changes without a restart.
                type: object
                properties:
                  onVolumeLost:
                    description: Whether a shard whose volume is lost waits for a person, or starts on
                      a new one.
                    type: string
                    enum:
                    - Wait
                    - StartEmpty
                    maxLength: 10
                    default: Wait
              backup:
                description: Saves the tables and the topics on a schedule. Changes without a restart.
                type: object
                required:
                - schedule
                properties:
                  url:
                    description: In an object store, such as s3://bucket/pong.
                    type: string
                    minLength: 1
                    maxLength: 1024
                  secretName:
                    description: A Secret with the store's variables, such as AWS_ACCESS_KEY_ID.
                    type: string
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    minLength: 1
                    maxLength: 253
                  claimName:
                    description: A PersistentVolumeClaim, in place of url.
                    type: string
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    minLength: 1
                    maxLength: 253
                  path:
                    description: 'Within the claim. Default: its root.'
                    type: string
                    minLength: 1
                    maxLength: 1024
                  podTemplate:
                    description: Merged over the generated pod, whose container is named archive.
                    type: object
                    properties: *id003
                    default: {}
                  schedule:
                    description: In cron's form, in UTC.
                    type: string
                    minLength: 1
                    maxLength: 256
                  keep:
                    description: How many of the newest backups stay.
                    type: integer
                    format: int64
                    minimum: 1
                    maximum: 100000
                    default: 24
                x-kubernetes-validations:
                - &id004
                  rule: has(self.url) != has(self.claimName)
                  message: give either url or claimName
                - &id005
                  rule: '!has(self.url) || self.url.matches(''^(s3|gs|az|https?)://[^/]'')'
                  message: 'url must look like s3://bucket/folder, with s3, gs or az, or for initFrom
                    also https or http: for a volume, use claimName'
                - &id006
                  rule: '!has(self.url) || !self.url.matches(''://[^/]*(:.*)?@|[?]'')'
                  message: 'url must have no user, password or query: put credentials in the Secret of
                    secretName'
                - &id007
                  rule: '!has(self.url) || !self.url.matches(''://.*/([.]{0,2}/|[.]{1,2}$)|[\t\r\n]'')'
                  message: url must have no line break or tab, and no part that is empty, . or ..
                - &id008
                  rule: '!has(self.path) || has(self.claimName)'
                  message: 'path needs claimName: a url has its path in it'
                - &id009
                  rule: '!has(self.path) || !(''/'' + self.path + ''/'').contains(''/../'')'
                  message: path must stay within the claim
                - rule: '!has(self.url) || !self.url.startsWith(''http'')'
                  message: 'a web server takes no backups: url must start with s3://, gs:// or az://'
                - rule: self.schedule.matches('^ *(@(yearly|annually|monthly|weekly|daily|midnight|hourly)|([*?]|[0-5]?[0-9](-[0-5]?[0-9])?)(/0?[1-9][0-9]{0,8})?(,([*?]|[0-5]?[0-9](-[0-5]?[0-9])?)(/0?[1-9][0-9]{0,8})?)*
                    +([*?]|([01]?[0-9]|2[0-3])(-([01]?[0-9]|2[0-3]))?)(/0?[1-9][0-9]{0,8})?(,([*?]|([01]?[0-9]|2[0-3])(-([01]?[0-9]|2[0-3]))?)(/0?[1-9][0-9]{0,8})?)*
                    +([*?]|(0?[1-9]|[12][0-9]|3[01])(-(0?[1-9]|[12][0-9]|3[01]))?)(/0?[1-9][0-9]{0,8})?(,([*?]|(0?[1-9]|[12][0-9]|3[01])(-(0?[1-9]|[12][0-9]|3[01]))?)(/0?[1-9][0-9]{0,8})?)*
                    +([*?]|(0?[1-9]|1[0-2]|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))(-(0?[1-9]|1[0-2]|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)))?)(/0?[1-9][0-9]{0,8})?(,([*?]|(0?[1-9]|1[0-2]|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))(-(0?[1-9]|1[0-2]|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)))?)(/0?[1-9][0-9]{0,8})?)*
                    +([*?]|(0?[0-6]|(?i:sun|mon|tue|wed|thu|fri|sat))(-(0?[0-6]|(?i:sun|mon|tue|wed|thu|fri|sat)))?)(/0?[1-9][0-9]{0,8})?(,([*?]|(0?[0-6]|(?i:sun|mon|tue|wed|thu|fri|sat))(-(0?[0-6]|(?i:sun|mon|tue|wed|thu|fri|sat)))?)(/0?[1-9][0-9]{0,8})?)*)
                    *$')
                  message: 'schedule must be a word such as @daily, or have cron''s five fields, as in
                    0 * * * *: minute 0-59, hour 0-23, day 1-31, month 1-12, and weekday 0-6 from Sunday'
              initFrom:
                description: An archive, or a folder of backups for its newest. It is loaded once, before
                  any client is served.
                type: object
                properties:
                  url:
                    description: In an object store, such as s3://bucket/pong.
                    type: string
                    minLength: 1
                    maxLength: 1024
                  secretName:
                    description: A Secret with the store's variables, such as AWS_ACCESS_KEY_ID.
                    type: string
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    minLength: 1
                    maxLength: 253
                  claimName:
                    description: A PersistentVolumeClaim, in place of url.
                    type: string
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    minLength: 1
                    maxLength: 253
                  path:
                    description: 'Within the claim. Default: its root.'
                    type: string
                    minLength: 1
                    maxLength: 1024
                  podTemplate:
                    description: Merged over the generated pod, whose container is named archive.
                    type: object
                    properties: *id003
                    default: {}
                x-kubernetes-validations:
                - *id004
                - *id005
                - *id006
                - *id007
                - *id008
                - *id009
            x-kubernetes-validations:
            - rule: 'type(self.memory) == int ? self.memory >= 201326592 : !quantity(self.memory).isLessThan(quantity(''192Mi''))'
              message: memory must be at least 192Mi, as a shard's own code takes much of that
            - rule: '!self.suspend || has(self.storage)'
              message: suspend needs storage, or the data would be lost
            - rule: '!has(self.expose) || self.encryption'
              message: 'expose needs encryption: true, or the data and the token would leave the cluster
                in the clear'
            - rule: has(self.storage) || self.tables.all(t, !has(t.spill) || !t.spill)
              message: a table with spill needs storage
            - rule: self.tables.all(table, table.capacity >= self.shards)
              message: a table's capacity is below shards, so a shard would hold nothing
            - rule: '!has(self.defaultTable) || self.tables.exists(t, t.name == self.defaultTable)'
              messageExpression: '"defaultTable ''" + self.defaultTable + "'' is no table"'
            - rule: '!has(self.initFrom) || has(oldSelf.initFrom)'
              message: 'initFrom cannot be added to a buffer that exists: use `replaymesh load`'
            - rule: 'has(self.encryption) ? has(oldSelf.encryption) && self.encryption == oldSelf.encryption
                : !has(oldSelf.encryption)'
              message: 'encryption cannot be changed: make a new ReplayBuffer, and carry the data over
                with `replaymesh save` and `load`'
            - rule: has(self.storage) == has(oldSelf.storage)
              message: 'storage cannot be added or removed: make a new ReplayBuffer, and carry the data
                over with `replaymesh save` and `load`'
          status:
            description: What the operator last saw.
            type: object
            properties:
              conditions:
                description: 'Ready: every shard serves. Settled: all of the spec is in effect. Degraded:
                  data was lost, a backup has failed, or a shard was OOM-killed or reports a problem.
                  Reconciling: a change is under way. Stalled: one needs a person. Flowing: no client
                  waits on a table that stands still.'
                type: array
                items:
                  type: object
                  required:
                  - type
                  properties:
                    type:
                      description: The condition's name.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: What is wrong, and what to do.
                      type: string
                    observedGeneration:
                      description: The generation that was judged.
                      type: integer
                      format: int64
                    lastTransitionTime:
                      description: When status last changed.
                      type: string
                      format: date-time
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              observedGeneration:
                description: The generation that this status describes.
                type: integer
                format: int64
              address:
                description: Where clients connect.
                type: string
              externalAddress:
                description: Where clients outside the cluster connect, once expose has an address.
                type: string
              endpoints:
                description: Each shard's address.
                type: array
                items:
                  type: string
              shards:
                description: The shards that belong to the buffer now.
                type: integer
                format: int64
              readyShards:
                description: How many of them are serving.
                type: integer
                format: int64
              selector:
                description: The label selector of the shards' pods.
                type: string
              image:
                description: The image that the shards run.
                type: string
              items:
                description: The items in all tables.
                type: integer
                format: int64
              tables:
                description: Each table, as counted when all shards last answered.
                type: array
                items:
                  type: object
                  required:
                  - name
                  properties:
                    name:
                      description: The table's name.
                      type: string
                    size:
                      description: The items that it holds.
                      type: integer
                      format: int64
                    capacity:
                      description: The items that it may hold.
                      type: integer
                      format: int64
                    bytes:
                      description: The memory that they take.
                      type: integer
                      format: int64
                    insertsPerSecond:
                      description: Over the last 10 seconds.
                      type: number
                    samplesPerSecond:
                      description: Over the last 10 seconds.
                      type: number
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
              dataLoss:
                description: The latest shards that started without their data.
                type: array
                items:
                  type: object
                  properties:
                    shard:
                      description: Its ordinal.
                      type: integer
                      format: int64
                    items:
                      description: What it held when it was last counted.
                      type: integer
                      format: int64
                    time:
                      description: When the loss was noticed.
                      type: string
                      format: date-time
                    process: &id010
                      description: The incarnation of the shard's process.
                      type: string
              lastBackup:
                description: The latest complete backup.
                type: object
                properties:
                  time:
                    description: When it ended.
                    type: string
                    format: date-time
                  location:
                    description: The archive's URL, or its claim and its path there.
                    type: string
                  items:
                    description: The items of all tables.
                    type: integer
                    format: int64
                  topics:
                    description: How many topics.
                    type: integer
                    format: int64
                  bytes:
                    description: The archive's size.
                    type: integer
                    format: int64
                  warning:
                    description: What was left out or dropped, and why.
                    type: string
              backupFailure:
                description: A failed backup since then.
                type: object
                properties:
                  time:
                    description: When the backup began.
                    type: string
                    format: date-time
                  job:
                    description: The name of its Job.
                    type: string
                  message:
                    description: The cause.
                    type: string
              initFrom:
                description: What became of spec.initFrom.
                type: object
                properties:
                  phase:
                    description: Loading, Loaded or Skipped.
                    type: string
                  time:
                    description: When it ended.
                    type: string
                    format: date-time
                  location:
                    description: The archive's URL, or its claim and its path there.
                    type: string
                  items:
                    description: The items of all tables.
                    type: integer
                    format: int64
                  topics:
                    description: How many topics.
                    type: integer
                    format: int64
                  bytes:
                    description: The archive's size.
                    type: integer
                    format: int64
                  warning:
                    description: What was left out or dropped, and why.
                    type: string
              holdings:
                description: The operator's own record of each shard's data, for no one else to rely on.
                type: array
                items:
                  type: object
                  required:
                  - shard
                  properties:
                    shard:
                      description: Its ordinal.
                      type: integer
                      format: int64
                    process: *id010
                    claim:
                      description: The UID of its claim.
                      type: string
                    volume:
                      description: The id of the log on its volume.
                      type: string
                    items:
                      description: What it holds.
                      type: integer
                      format: int64
                    lost:
                      description: What its log has been found to lack.
                      type: integer
                      format: int64
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - shard
              removedTables:
                description: The operator's own record of removed tables, for no one else to rely on.
                type: array
                items:
                  type: object
                  required:
                  - name
                  properties:
                    name:
                      description: The table's name.
                      type: string
                    epoch:
                      description: The first version of the config that may lack it.
                      type: integer
                      format: int64
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
              membership:
                description: The operator's own record of a resize, for no one else to rely on.
                type: object
                required:
                - uid
                - shards
                - members
                - retired
                - epoch
                - digest
                properties:
                  uid:
                    description: What the data is stamped with.
                    type: string
                  shards:
                    description: Ordinals below this take writes.
                    type: integer
                    format: int64
                  members:
                    description: Ordinals below this may hold items.
                    type: integer
                    format: int64
                  retired:
                    description: Ordinals from members up to this are being removed.
                    type: integer
                    format: int64
                  epoch:
                    description: The version of the shards' config.
                    type: integer
                    format: int64
                  digest:
                    description: A digest of that config.
                    type: string
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 52 && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: metadata.name must have at most 52 lower-case letters, digits and hyphens, start with
            a letter and not end with a hyphen
